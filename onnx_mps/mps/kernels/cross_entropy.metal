// The cross-entropy of each row of logits, and its gradient, which takes their place. A threadgroup takes a row.

constant constexpr uint LANES = 256;

kernel void cross_entropy(
    device float* losses [[buffer(0)]],
    device T* logits [[buffer(1)]],
    device const long* labels [[buffer(2)]],
    constant long& classes [[buffer(3)]],
    uint row [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float peaks[LANES / 32], totals[LANES / 32];
  const uint length = uint(classes);
  const long label = labels[row];
  const bool counts = label >= 0 && label < classes;
  device T* scores = logits + row * length;

  float peak = -INFINITY;
#pragma unroll 8
  for (uint i = lane; i < length; i += LANES) peak = fmax(peak, float(scores[i]));
  peak = simd_max(peak);
  if (lane % 32 == 0) peaks[lane / 32] = peak;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint i = 0; i < LANES / 32; ++i) peak = fmax(peak, peaks[i]);

  float total = 0.0f;
#pragma unroll 8
  for (uint i = lane; i < length; i += LANES) total += exp(float(scores[i]) - peak);
  total = simd_sum(total);
  if (lane % 32 == 0) totals[lane / 32] = total;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  total = 0.0f;
  for (uint i = 0; i < LANES / 32; ++i) total += totals[i];

  // No thread reads an element that another one writes.
  if (lane == (counts ? uint(label) % LANES : 0)) {
    losses[row] = counts ? log(total) - (float(scores[uint(label)]) - peak) : 0.0f;
  }
  // A batch is loaded before any of it is stored, since a load cannot move ahead of a store.
  for (uint first = lane; first < length; first += 8 * LANES) {
    float batch[8];
#pragma unroll
    for (uint j = 0; j < 8; ++j) batch[j] = float(scores[first + j * LANES < length ? first + j * LANES : first]);
#pragma unroll
    for (uint j = 0; j < 8; ++j) {
      const uint i = first + j * LANES;
      const float gradient = exp(batch[j] - peak) / total - (long(i) == label ? 1.0f : 0.0f);
      if (i < length) scores[i] = T(counts ? gradient : 0.0f);
    }
  }
}
