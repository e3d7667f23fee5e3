// Enough of <metal_stdlib> for NVRTC to compile this package's shaders as CUDA device functions.
#pragma once

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

struct half {
  ushort bits;
  half() = default;
  explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat {
  ushort bits;
  bfloat() = default;
  explicit bfloat(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const { return __uint_as_float(uint(bits) << 16); }
};

namespace metal {

template <typename Element, int Size>
struct vec;

template <typename Element>
struct alignas(4 * sizeof(Element)) vec<Element, 4> {
  Element x, y, z, w;
  vec() = default;
  vec(Element x, Element y, Element z, Element w) : x(x), y(y), z(z), w(w) {}
};

template <typename Number>
Number clamp(Number x, Number low, Number high) {
  return min(max(x, low), high);
}

namespace precise {
using ::tanh;
}

namespace mem_flags {
enum { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
}

inline void threadgroup_barrier(int) { __syncthreads(); }

template <typename Number>
Number simd_sum(Number x) {
  for (int distance = 16; distance > 0; distance /= 2) x += __shfl_xor_sync(0xffffffff, x, distance);
  return x;
}

inline float simd_max(float x) {
  for (int distance = 16; distance > 0; distance /= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, distance));
  return x;
}

}  // namespace metal

// What a generated entry point passes to a shader.
namespace entry {

struct alignas(8) Constants {
  char bytes[CONSTANT_BYTES];
};

struct Index {
  uint3 value;
  operator uint() const { return value.x; }
  operator uint2() const { return make_uint2(value.x, value.y); }
  operator uint3() const { return value; }
};

inline Index thread_position_in_grid() {
  return {make_uint3(
      blockIdx.x * blockDim.x + threadIdx.x,
      blockIdx.y * blockDim.y + threadIdx.y,
      blockIdx.z * blockDim.z + threadIdx.z)};
}
inline Index thread_position_in_threadgroup() { return {threadIdx}; }
inline Index threadgroup_position_in_grid() { return {blockIdx}; }
inline uint thread_index_in_simdgroup() {
  return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32;
}

// Metal launches no surplus threads.
inline bool is_surplus(uint3 threads) {
  const uint3 position = thread_position_in_grid();
  return position.x >= threads.x || position.y >= threads.y || position.z >= threads.z;
}

}  // namespace entry

#define kernel __forceinline__
#define device
#define thread
#define constant const
#define threadgroup __shared__
