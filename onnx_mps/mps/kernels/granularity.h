// Which scale and zero point belong to each element of a tensor seen as [outer, length, inner].

#include "integers.h"

struct Granularity {
  uint length;
  uint inner;
  uint block;  // 0 for one scale per index along the axis
  bool per_tensor;
};

inline Granularity granularity_of(constant long* description) {
  Granularity granularity;
  granularity.length = uint(description[0]);
  granularity.inner = uint(description[1]);
  granularity.block = uint(description[2]);
  granularity.per_tensor = granularity.length == 0;
  return granularity;
}

struct Position {
  uint inner;
  uint along;
  uint in_block;
  uint scale_row;  // a row holds one scale, or `inner` of them if blocked
};

inline Position position_of(uint element, Granularity g) {
  Position at;
  at.inner = element % g.inner;
  at.along = quotient_mod(element, g.inner, g.length);
  at.in_block = 0;
  at.scale_row = at.along;
  if (g.block != 0) {
    const uint blocks = (g.length + g.block - 1u) / g.block;
    at.in_block = at.along % g.block;
    at.scale_row = element / (g.inner * g.length) * blocks + at.along / g.block;
  }
  return at;
}

inline Position next_position(Position at, Granularity g) {
  if (++at.inner < g.inner) return at;
  at.inner = 0;
  if (++at.along == g.length) at.along = 0;
  if (g.block == 0) {
    at.scale_row = at.along;
  } else if (++at.in_block == g.block || at.along == 0) {
    at.in_block = 0;
    ++at.scale_row;
  }
  return at;
}

inline uint scale_index(Position at, Granularity g) {
  return g.block == 0 ? at.scale_row : at.scale_row * g.inner + at.inner;
}

inline bool run_shares_scale(Position at, Granularity g) {
  if (g.block == 0) return at.inner + RUN <= g.inner;
  return g.inner == 1 && at.in_block + RUN <= g.block && at.along + RUN <= g.length;
}

// A `zero_type` of no bits means that there are no zero points.
inline void load_parameters(
    thread float* scale,
    thread int* zero,
    device const T* scales,
    device const void* zeros,
    IntegerType zero_type,
    uint first,
    uint count,
    Granularity g) {
  uint index = 0;
  if (!g.per_tensor) {
    Position at = position_of(first, g);
    if (!run_shares_scale(at, g)) {
      for (uint j = 0; j < RUN; ++j) {
        if (j < count) index = scale_index(at, g);
        scale[j] = float(scales[index]);
        zero[j] = zero_type.bits == 0 ? 0 : integer_at(zeros, index, zero_type);
        at = next_position(at, g);
      }
      return;
    }
    index = scale_index(at, g);
  }
  const float shared_scale = float(scales[index]);
  const int shared_zero = zero_type.bits == 0 ? 0 : integer_at(zeros, index, zero_type);
  for (uint j = 0; j < RUN; ++j) {
    scale[j] = shared_scale;
    zero[j] = shared_zero;
  }
}
