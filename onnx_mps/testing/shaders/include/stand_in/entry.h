// What the generated entry points use to call a kernel and to describe its parameters to Python.
#pragma once
#include <stand_in/runtime.h>
#include <stand_in/vectors.h>

namespace metal {
template <class T>
struct atomic;
}

namespace stand_in {
// A parameter's type as its caller sees it, without an outer const or __restrict.
template <class T>
T parameter_of(void (*)(T));
template <class T>
using passed = decltype(parameter_of(static_cast<void (*)(T)>(nullptr)));

// The torch dtype of a type's elements; empty for a struct, which may hold anything.
template <class T>
constexpr const char* dtype = "";
template <class T>
constexpr const char* dtype<const T> = dtype<T>;
template <class T, int N, bool P>
constexpr const char* dtype<metal::vec<T, N, P>> = dtype<T>;
template <class T>
constexpr const char* dtype<metal::atomic<T>> = dtype<T>;
#define STAND_IN_DTYPE(T, name) \
  template <>                   \
  constexpr const char* dtype<T> = #name;
STAND_IN_DTYPE(bool, bool) STAND_IN_DTYPE(char, int8) STAND_IN_DTYPE(int8_t, int8) STAND_IN_DTYPE(uchar, uint8)
STAND_IN_DTYPE(short, int16) STAND_IN_DTYPE(ushort, uint16) STAND_IN_DTYPE(int, int32) STAND_IN_DTYPE(uint, uint32)
STAND_IN_DTYPE(long, int64) STAND_IN_DTYPE(ulong, uint64)
STAND_IN_DTYPE(half, float16) STAND_IN_DTYPE(bfloat, bfloat16) STAND_IN_DTYPE(float, float32)

// Mirrored by BufferLayout in arguments.py.
struct BufferLayout {
  const char* dtype;
  size_t least_bytes, alignment;
  bool writable;
};

template <class Parameter>
struct Buffer;
template <class T>
struct Buffer<T*> {
  static constexpr size_t alignment() {
    if constexpr (one_of<T, void>) return 1; else return alignof(T);
  }
  static constexpr BufferLayout layout{dtype<T>, 0, alignment(), !__is_same(T, const T)};
  static T* bind(void* data) { return static_cast<T*>(data); }
};
template <class T>
struct Buffer<T&> {
  static constexpr BufferLayout layout{dtype<T>, sizeof(T), alignof(T), !__is_same(T, const T)};
  static T& bind(void* data) { return *static_cast<T*>(data); }
};

template <class T>
T builtin(uint value) {
  static_assert(one_of<T, uint, ushort>, "a thread attribute must be uint or ushort, or a vector of them");
  return value;
}
template <class T>
T builtin(const uint (&values)[3]) {
  if constexpr (scalar<T>)
    return builtin<T>(values[0]);
  else
    return T::generate([&](int i) { return builtin<decltype(T::x)>(values[i]); });
}
}  // namespace stand_in
