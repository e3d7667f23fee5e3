// Declares Metal's types and functions for clang's OpenCL C++ mode, which knows address spaces.
// Types are loose here, since g++ checks those; what matters is where each pointer and reference may point.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define kernel
#define device __global
#define constant __constant
#define thread __private
#define threadgroup __local
#include <stand_in/aliases.h>

using bfloat = _Float16;  // a second 16-bit float, distinct from half

template <class To, class From>
To as_type(From);

namespace stand_in {
ulong threadgroup_memory(uint, ulong);
}

namespace metal {
template <class T, int N>
struct vec {
  T x, y, z, w;
  vec() = default;
  template <class... Parts>
  constexpr vec(Parts...) : x(), y(), z(), w() {}
  template <class... Parts>
  constexpr vec(Parts...) constant : x(), y(), z(), w() {}
  vec(const vec&) = default;
  vec(const constant vec&);
  T& operator[](int) const;
  T operator[](int) const constant;
  template <int... Picks>
  vec<T, sizeof...(Picks)>& swizzle() const;
  template <int... Picks>
  vec<T, sizeof...(Picks)> swizzle() const constant;
};

#define BINARY(op, Element)                      \
  template <class T, int N, class Other>         \
  vec<Element, N> operator op(vec<T, N>, Other); \
  template <class T, int N>                      \
  vec<Element, N> operator op(float, vec<T, N>);
#define ARITHMETIC(op)                   \
  BINARY(op, T)                          \
  template <class T, int N, class Other> \
  void operator op##=(vec<T, N>&, Other);
#define UNARY(op)           \
  template <class T, int N> \
  vec<T, N> operator op(vec<T, N>);
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
BINARY(==, bool) BINARY(!=, bool) BINARY(<, bool) BINARY(<=, bool) BINARY(>, bool) BINARY(>=, bool)
BINARY(&&, bool) BINARY(||, bool) UNARY(-) UNARY(~) UNARY(!)

// address_spaces.py declares the other functions that a shader calls with this.
#define FUNCTION(name)              \
  template <class T, class... Rest> \
  T name(T, Rest...);
template <class T, int N>
T dot(vec<T, N>, vec<T, N>);
template <class T, int N>
T length(vec<T, N>);
template <class T>
bool any(T);
template <class T>
bool all(T);
bool simd_is_first();
struct simd_vote {
  using vote_t = ulong;
  operator vote_t() const;
};
simd_vote simd_ballot(bool);

enum class mem_flags { mem_none, mem_device, mem_threadgroup, mem_texture };
mem_flags operator|(mem_flags, mem_flags);

enum memory_order { memory_order_relaxed };
template <class T>
struct atomic { T stored; };
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;
using atomic_bool = atomic<bool>;
#define ATOMIC_FUNCTION(name)                \
  template <class T, class... Rest>          \
  T name(const device atomic<T>*, Rest...);  \
  template <class T, class... Rest>          \
  T name(const threadgroup atomic<T>*, Rest...);

template <class T, ulong N>
struct array {
  T items[N];
  T& operator[](ulong) const;
  T operator[](ulong) const constant;
};

template <class T>
struct numeric_limits {
  static T min(), max(), lowest(), epsilon(), infinity(), quiet_NaN();
};

template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> { using type = T; };
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;
template <class A, class B>
constant constexpr bool is_same_v = __is_same(A, B);
template <class T>
constant constexpr bool is_integral_v = __is_integral(T);
template <class T>
constant constexpr bool is_floating_point_v = __is_floating_point(T);

namespace precise { using namespace metal; }
namespace fast { using namespace metal; }
}  // namespace metal

#define VECTORS_OF_WIDTH(T, N) \
  using T##N = metal::vec<T, N>; \
  using packed_##T##N = T##N;
#define VECTORS(T) VECTORS_OF_WIDTH(T, 2) VECTORS_OF_WIDTH(T, 3) VECTORS_OF_WIDTH(T, 4)
VECTORS(bool) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort) VECTORS(int) VECTORS(uint)
VECTORS(long) VECTORS(ulong) VECTORS(half) VECTORS(bfloat) VECTORS(float)

#undef BINARY
#undef ARITHMETIC
#undef UNARY
#undef VECTORS
#undef VECTORS_OF_WIDTH
