// The softmax of attention and its gradient, for a block of queries.
// A SIMD group takes one query's row, or a whole threadgroup if the rows are long.

constant constexpr uint SIMD_WIDTH = 32, GROUP = 256;
constant constexpr float DROWNING = -1e9f;  // as in workarounds/attention.py

// A row that sees no key has weights of zero.
inline float weight_of(float logit, float peak) { return exp(logit - (peak == -INFINITY ? 0.0f : peak)); }

// Gives each lane of a SIMD group the peak of them all, and their sums under that peak.
inline void join_lanes(thread float& peak, thread float& total, thread float& weighted) {
  const float own = peak;
  peak = simd_max(own);
  total = simd_sum(total * weight_of(own, peak));
  weighted = simd_sum(weighted * weight_of(own, peak));
}

// `products` holds the queries times the keys, and then the upstream gradient times the values. They become the
// gradient of the first, and then the softmax. Rows and columns that are only padding become zeros.
kernel void softmax_gradient(
    device float* products [[buffer(0)]],
    device const float* mask [[buffer(1)]],
    constant long* sizes [[buffer(2)]],
    constant float& scale [[buffer(3)]],
    uint3 place [[thread_position_in_grid]]) {
  threadgroup float peaks[GROUP / SIMD_WIDTH], totals[GROUP / SIMD_WIDTH], weighteds[GROUP / SIMD_WIDTH];
  const uint lanes = uint(sizes[12]);
  const uint heads = uint(sizes[0]), rows = uint(sizes[1]), columns = uint(sizes[2]), second = uint(sizes[3]);
  const uint lane = place.x, query = uint(sizes[4]) + place.y, batch = place.z / heads, head = place.z - batch * heads;
  if (place.y >= rows) return;
  const bool has_mask = sizes[8] != 0;
  const uint keys = query >= uint(sizes[5]) ? 0u : sizes[7] != 0 ? min(query + 1u, uint(sizes[6])) : uint(sizes[6]);
  const uint start = (place.z * rows + place.y) * columns;
  device float* scores = products + start;
  device const float* penalties = mask + (batch * uint(sizes[9]) + head * uint(sizes[10]) + query * uint(sizes[11]));

  // One pass gives the sums too: whenever the peak rises, they are scaled down to match it.
  float peak = -INFINITY, total = 0.0f, weighted = 0.0f;
  for (uint first = lane; first < keys; first += 4 * lanes) {
    float logits[4], upstream[4];
    const float before = peak;
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint key = first + i * lanes;
      logits[i] = key < keys ? scores[key] * scale + (has_mask ? penalties[key] : 0.0f) : -INFINITY;
      upstream[i] = key < keys ? scores[second + key] : 0.0f;
      peak = fmax(peak, logits[i]);
    }
    total *= weight_of(before, peak);
    weighted *= weight_of(before, peak);
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      total += weight_of(logits[i], peak);
      weighted += weight_of(logits[i], peak) * upstream[i];
    }
  }
  join_lanes(peak, total, weighted);
  if (lanes == GROUP) {
    const uint simd = lane / SIMD_WIDTH, within = lane - simd * SIMD_WIDTH;
    if (within == 0) {
      peaks[simd] = peak;
      totals[simd] = total;
      weighteds[simd] = weighted;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const bool reads = within < GROUP / SIMD_WIDTH;
    peak = reads ? peaks[within] : -INFINITY;
    total = reads ? totals[within] : 0.0f;
    weighted = reads ? weighteds[within] : 0.0f;
    join_lanes(peak, total, weighted);
  }
  // The scores are lost under huge penalties, and have no gradient, as on the plain path.
  const float slope = peak > DROWNING ? scale : 0.0f;
  const float share = total == 0.0f ? 0.0f : 1.0f / total, mean = weighted * share;

  // A batch is loaded before any of it is stored, since a load cannot move ahead of a store.
  for (uint first = lane; first < columns; first += 4 * lanes) {
    float weights[4], upstream[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint key = first + i * lanes;
      const bool is_real = key < keys;
      weights[i] = is_real ? weight_of(scores[key] * scale + (has_mask ? penalties[key] : 0.0f), peak) * share : 0.0f;
      upstream[i] = is_real ? scores[second + key] - mean : 0.0f;
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint key = first + i * lanes;
      if (key < columns) {
        scores[key] = weights[i] * upstream[i] * slope;
        scores[second + key] = weights[i];
      }
    }
  }
}
