// Type traits, numeric limits and arrays.
#pragma once
#include <stand_in/vectors.h>

namespace metal {
template <bool Condition, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> { using type = T; };
template <bool Condition, class T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, class A, class B>
struct conditional { using type = A; };
template <class A, class B>
struct conditional<false, A, B> { using type = B; };
template <bool Condition, class A, class B>
using conditional_t = typename conditional<Condition, A, B>::type;

template <class A, class B>
struct is_same { static constexpr bool value = __is_same(A, B); };
template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);
template <class T>
constexpr bool is_scalar_v = stand_in::scalar<T>;
template <class T>
constexpr bool is_integral_v = stand_in::integer<T>;
template <class T>
constexpr bool is_floating_point_v = stand_in::floating<T>;
template <class T>
constexpr bool is_unsigned_v = stand_in::one_of<T, bool, uchar, ushort, uint, ulong>;
template <class T>
constexpr bool is_signed_v = is_scalar_v<T> && !is_unsigned_v<T>;

template <class T>
T&& declval();

template <class T>
struct numeric_limits {
  static constexpr bool has_infinity = false;
  static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + is_signed_v<T>)); }
  static constexpr T min() { return is_signed_v<T> ? T(-max() - 1) : T(0); }
  static constexpr T lowest() { return min(); }
};

#define STAND_IN_FLOAT_LIMITS(T, smallest, largest, step) \
  template <>                                             \
  struct numeric_limits<T> {                              \
    static constexpr bool has_infinity = true;            \
    static constexpr T min() { return T(smallest); }      \
    static constexpr T max() { return T(largest); }       \
    static constexpr T lowest() { return T(-largest); }   \
    static constexpr T epsilon() { return T(step); }      \
    static constexpr T infinity() { return T(INFINITY); } \
    static constexpr T quiet_NaN() { return T(NAN); }     \
  };
STAND_IN_FLOAT_LIMITS(float, FLT_MIN, FLT_MAX, FLT_EPSILON)
STAND_IN_FLOAT_LIMITS(half, 0x1p-14f, 65504.f, 0x1p-10f)
STAND_IN_FLOAT_LIMITS(bfloat, FLT_MIN, 0x1.FEp127f, 0x1p-7f)

template <class T, size_t N>
struct array {
  T items[N];
  constexpr T& operator[](size_t i) { return items[i]; }
  constexpr const T& operator[](size_t i) const { return items[i]; }
  constexpr size_t size() const { return N; }
};
}  // namespace metal
