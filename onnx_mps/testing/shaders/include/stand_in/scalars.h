// Scalar types and constants, which Metal knows without any include.
#pragma once

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;
using size_t = ulong;
using ptrdiff_t = long;
using half = _Float16;

#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define MAXFLOAT __FLT_MAX__
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX half(65504)
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu
#define LONG_MAX __LONG_MAX__
#define LONG_MIN (-LONG_MAX - 1)
#define M_E_F 2.718281828459045f
#define M_LN2_F 0.693147180559945f
#define M_LN10_F 2.302585092994046f
#define M_LOG2E_F 1.442695040888963f
#define M_LOG10E_F 0.434294481903252f
#define M_PI_F 3.141592653589793f
#define M_PI_2_F 1.570796326794897f
#define M_PI_4_F 0.785398163397448f
#define M_1_PI_F 0.318309886183791f
#define M_2_PI_F 0.636619772367581f
#define M_2_SQRTPI_F 1.128379167095513f
#define M_SQRT2_F 1.414213562373095f
#define M_SQRT1_2_F 0.707106781186548f

namespace stand_in {
template <class T, class... Choices>
concept one_of = (__is_same(const volatile T, const volatile Choices) || ...);
template <class T>
concept integer = one_of<T, bool, char, int8_t, uchar, short, ushort, int, uint, long, ulong>;
}  // namespace stand_in

template <class To, class From>
constexpr To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

// As in Metal, a bfloat widens to float by itself, but a float needs a cast to become a bfloat.
struct bfloat {
  ushort bits;
  bfloat() = default;
  constexpr explicit bfloat(float value) : bits(value != value ? 0x7FC0 : round_to_even(as_type<uint>(value))) {}
  constexpr bfloat(stand_in::integer auto value) : bfloat(float(value)) {}
  template <class T>
    requires stand_in::integer<T> || stand_in::one_of<T, float, half>
  constexpr explicit(!__is_same(T, float)) operator T() const {
    return T(as_type<float>(uint(bits) << 16));
  }
  constexpr bfloat operator-() const { return bfloat(-float(*this)); }

 private:
  static constexpr ushort round_to_even(uint wide) { return (wide + 0x7FFF + (wide >> 16 & 1)) >> 16; }
};

namespace stand_in {
template <class T>
concept floating = one_of<T, float, half, bfloat>;
template <class T>
concept scalar = integer<T> || floating<T>;
template <class A, class B>
concept with_bfloat = scalar<A> && scalar<B> && one_of<bfloat, A, B>;
}  // namespace stand_in

#define STAND_IN_BFLOAT_ARITHMETIC(op)                                                       \
  template <class A, stand_in::with_bfloat<A> B>                                             \
  constexpr auto operator op(A a, B b) {                                                     \
    if constexpr (stand_in::one_of<float, A, B> || stand_in::one_of<half, A, B>)             \
      return float(a) op float(b);                                                           \
    else                                                                                     \
      return bfloat(float(a) op float(b));                                                   \
  }                                                                                          \
  template <class A, stand_in::with_bfloat<A> B>                                             \
  constexpr A& operator op##=(A& a, B b) {                                                   \
    return a = A(a op b);                                                                    \
  }
#define STAND_IN_BFLOAT_COMPARISON(op)           \
  template <class A, stand_in::with_bfloat<A> B> \
  constexpr bool operator op(A a, B b) {         \
    return float(a) op float(b);                 \
  }
#define STAND_IN_EACH_ARITHMETIC(define) define(+) define(-) define(*) define(/)
#define STAND_IN_EACH_COMPARISON(define) define(==) define(!=) define(<) define(<=) define(>) define(>=)
STAND_IN_EACH_ARITHMETIC(STAND_IN_BFLOAT_ARITHMETIC)
STAND_IN_EACH_COMPARISON(STAND_IN_BFLOAT_COMPARISON)

namespace metal {}
