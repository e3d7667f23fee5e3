// The softmax of attention and its gradient, for a block of queries. A SIMD group takes one query's row.

constant constexpr uint LANES = 32;
constant constexpr float DROWNING = -1e9f;  // as in workarounds/attention.py

// `products` holds the queries times the keys, and then the upstream gradient times the values. `out` gets the
// gradient of the first, and then the softmax. Rows and columns that are only padding become zeros.
kernel void softmax_gradient(
    device float* out [[buffer(0)]],
    device const float* products [[buffer(1)]],
    device const float* mask [[buffer(2)]],
    constant long* sizes [[buffer(3)]],
    constant float& scale [[buffer(4)]],
    uint3 place [[thread_position_in_grid]]) {
  const uint heads = uint(sizes[0]), rows = uint(sizes[1]), columns = uint(sizes[2]), second = uint(sizes[3]);
  const uint lane = place.x, query = uint(sizes[4]) + place.y, batch = place.z / heads, head = place.z - batch * heads;
  if (place.y >= rows) return;
  const bool has_mask = sizes[8] != 0;
  const uint keys = query >= uint(sizes[5]) ? 0u : sizes[7] != 0 ? min(query + 1u, uint(sizes[6])) : uint(sizes[6]);
  const uint start = (place.z * rows + place.y) * columns;
  device const float* scores = products + start;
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

#pragma unroll 4
  for (uint key = lane; key < columns; key += LANES) {
    float weight = 0.0f, gradient = 0.0f;
    if (key < keys) {
      weight = exp(scores[key] * scale + (has_mask ? penalties[key] : 0.0f) - peak) * share;
      gradient = weight * (scores[second + key] - mean) * slope;
    }
    out[start + key] = gradient;
    out[start + second + key] = weight;
  }
}
