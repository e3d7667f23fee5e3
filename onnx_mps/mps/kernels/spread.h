// A threadgroup takes a stretch of a tensor, in which each thread has SPREAD elements that lie GROUP apart. So
// neighbouring threads read neighbouring elements.

constant constexpr uint GROUP = 256;
constant constexpr uint SPREAD = 8;

// `index` counts the threads of the grid, and `place` those of the threadgroup.
inline uint first_of_spread(uint index, uint place) {
  return (index - place) * SPREAD + place;
}

// All at once, so that the thread waits for memory only once. Past the tensor's end the values are zeros.
template <typename Stored>
inline void load_spread(thread float* values, device const Stored* x, uint first, uint count) {
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) values[j] = first + j * GROUP < count ? float(x[first + j * GROUP]) : 0.0f;
}

template <typename Stored>
inline void store_spread(device Stored* out, thread const float* values, uint first, uint count) {
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) {
    if (first + j * GROUP < count) out[first + j * GROUP] = Stored(values[j]);
  }
}
