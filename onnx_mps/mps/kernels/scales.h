// Scales are of type T, or float32 where `.half()` has narrowed the activations and left the scales exact.
inline float scale_at(device const void* scales, uint index, bool is_wide) {
  return is_wide ? ((device const float*)scales)[index] : float(((device const T*)scales)[index]);
}
