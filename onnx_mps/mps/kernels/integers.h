// Quantised integers of 2 to 32 bits, read a run of consecutive elements at a time.

#include "common.h"

constant constexpr uint RUN = 8;

struct IntegerType {
  uint bits;  // as stored; the first element of a byte is in its lowest bits
  int sign;   // the value of the sign bit, or 0 for an unsigned type
};

inline IntegerType integer_type(constant long* description) {
  IntegerType type;
  type.bits = uint(description[0]);
  type.sign = int(description[1]);
  return type;
}

inline int extend_sign(uint pattern, IntegerType type) {
  return (int(pattern) ^ type.sign) - type.sign;
}

inline int integer_at(device const void* data, uint index, IntegerType type) {
  if (type.bits == 32) return ((device const int*)data)[index];
  if (type.bits == 16) return extend_sign(((device const ushort*)data)[index], type);
  const uint per_byte_log2 = type.bits == 8 ? 0u : (type.bits == 4 ? 1u : 2u);
  const uint stored = ((device const uchar*)data)[index >> per_byte_log2];
  return extend_sign((stored >> ((index * type.bits) & 7u)) & ((1u << type.bits) - 1u), type);
}

// Places past `count` repeat the last element.
inline void load_integers(thread int* run, device const void* data, uint first, uint count, IntegerType type) {
  device const uchar* bytes = (device const uchar*)data;
  if (count == RUN && type.bits == 8) {
    bytes += first;
    for (uint j = 0; j < RUN; ++j) run[j] = extend_sign(bytes[j], type);
  } else if (count == RUN && type.bits == 4 && (first & 1u) == 0) {
    bytes += first >> 1;
    for (uint j = 0; j < RUN; ++j) run[j] = extend_sign((uint(bytes[j >> 1]) >> (4 * (j & 1u))) & 15u, type);
  } else {
    for (uint j = 0; j < RUN; ++j) run[j] = integer_at(data, first + min(j, count - 1u), type);
  }
}

// `out` is the start of a fresh tensor, so it is aligned for vectors.
template <typename Stored, typename Value>
inline void store_run(device Stored* out, uint first, uint count, thread const Value* run) {
  if (count == RUN && (first & 3u) == 0) {
    device vec<Stored, 4>* quads = (device vec<Stored, 4>*)(out + first);
    quads[0] = vec<Stored, 4>(Stored(run[0]), Stored(run[1]), Stored(run[2]), Stored(run[3]));
    quads[1] = vec<Stored, 4>(Stored(run[4]), Stored(run[5]), Stored(run[6]), Stored(run[7]));
  } else {
    for (uint j = 0; j < RUN; ++j) {
      if (j < count) out[first + j] = Stored(run[j]);
    }
  }
}
