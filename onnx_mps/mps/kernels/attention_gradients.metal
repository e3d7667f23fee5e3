// The softmax of attention and its gradient, for a block of queries. A SIMD group takes one query's row.

constant constexpr uint LANES = 32;
constant constexpr float DROWNING = -1e9f;  // as in workarounds/attention.py

// `products` holds the queries times the keys, and then the upstream gradient times the values. They become the
// gradient of the first, and then the softmax. Rows and columns that are only padding become zeros.
kernel void softmax_gradient(
    device float* products [[buffer(0)]],
    device const float* mask [[buffer(1)]],
    constant long* sizes [[buffer(2)]],
    constant float& scale [[buffer(3)]],
    uint3 place [[thread_position_in_grid]]) {
  const uint heads = uint(sizes[0]), rows = uint(sizes[1]), columns = uint(sizes[2]), second = uint(sizes[3]);
  const uint lane = place.x, query = uint(sizes[4]) + place.y, batch = place.z / heads, head = place.z - batch * heads;
  if (place.y >= rows) return;
  const bool has_mask = sizes[8] != 0;
  const uint keys = query >= uint(sizes[5]) ? 0u : sizes[7] != 0 ? min(query + 1u, uint(sizes[6])) : uint(sizes[6]);
  const uint start = (place.z * rows + place.y) * columns;
  device float* scores = products + start;
  device const float* penalties = mask + (batch * uint(sizes[9]) + head * uint(sizes[10]) + query * uint(sizes[11]));

  float peak = -INFINITY;
#pragma unroll 4
  for (uint key = lane; key < keys; key += LANES) peak = fmax(peak, scores[key] * scale + (has_mask ? penalties[key] : 0.0f));
  peak = simd_max(peak);
  // The scores are lost under huge penalties, and have no gradient, as on the plain path.
  const float slope = peak > DROWNING ? scale : 0.0f;
  // A row that sees no key has weights of zero.
  if (peak == -INFINITY) peak = 0.0f;

  float total = 0.0f, weighted = 0.0f;
#pragma unroll 4
  for (uint key = lane; key < keys; key += LANES) {
    const float weight = exp(scores[key] * scale + (has_mask ? penalties[key] : 0.0f) - peak);
    total += weight;
    weighted += weight * scores[second + key];
  }
  total = simd_sum(total);
  const float share = total == 0.0f ? 0.0f : 1.0f / total, mean = simd_sum(weighted) * share;

  // A batch is loaded before any of it is stored, since a load cannot move ahead of a store.
  for (uint first = lane; first < columns; first += 4 * LANES) {
    float weights[4], upstream[4];
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint key = first + i * LANES;
      const bool is_real = key < keys;
      weights[i] = is_real ? exp(scores[key] * scale + (has_mask ? penalties[key] : 0.0f) - peak) * share : 0.0f;
      upstream[i] = is_real ? scores[second + key] - mean : 0.0f;
    }
#pragma unroll
    for (uint i = 0; i < 4; ++i) {
      const uint key = first + i * LANES;
      if (key < columns) {
        scores[key] = weights[i] * upstream[i] * slope;
        scores[second + key] = weights[i];
      }
    }
  }
}
