// The half and bfloat types.
#pragma once
#include <stand_in/aliases.h>

using half = _Float16;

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
