// Apple's compiler miscompiles integer (x / A) % B unless the quotient passes through memory.
// torch works around the same fault in c10/metal/utils.h.
inline uint quotient_mod(uint x, uint divisor, uint modulus) {
  volatile uint quotient = x / divisor;
  return quotient % modulus;
}

// Four elements that one load fetched, as floats.
inline void widen(thread float* values, vec<T, 4> four) {
  values[0] = float(four.x);
  values[1] = float(four.y);
  values[2] = float(four.z);
  values[3] = float(four.w);
}

// Scales are of type T, or float32 where `.half()` has narrowed the activations and left the scales exact.
inline float scale_at(device const void* scales, uint index, bool is_wide) {
  return is_wide ? ((device const float*)scales)[index] : float(((device const T*)scales)[index]);
}
