// Four elements that one load fetched, as floats.
inline void widen(thread float* values, vec<T, 4> four) {
  values[0] = float(four.x);
  values[1] = float(four.y);
  values[2] = float(four.z);
  values[3] = float(four.w);
}
