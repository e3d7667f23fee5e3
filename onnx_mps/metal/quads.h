// Four elements that one load fetched, as floats.
inline void widen(thread float* values, vec<T, 4> quad) {
  values[0] = float(quad.x);
  values[1] = float(quad.y);
  values[2] = float(quad.z);
  values[3] = float(quad.w);
}
