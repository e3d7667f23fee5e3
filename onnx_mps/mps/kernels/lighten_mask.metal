// Halves the penalties of the rows of an attention mask that hide every key. A SIMD group takes a row.
kernel void lighten_mask(
    device T* result [[buffer(0)]],
    device const T* mask [[buffer(1)]],
    constant long& length [[buffer(2)]],
    constant float& least_peak [[buffer(3)]],
    constant float& threshold [[buffer(4)]],
    uint position [[thread_position_in_grid]]) {
  const uint start = position / 32 * uint(length), lane = position % 32;
  float peak = least_peak;
  for (uint i = lane; i < uint(length); i += 32) peak = fmax(peak, float(mask[start + i]));
  peak = simd_max(peak);
  const float shift = fabs(peak) > threshold ? 0.5f * peak : 0.0f;
  for (uint i = lane; i < uint(length); i += 32) result[start + i] = T(float(mask[start + i]) - shift);
}
