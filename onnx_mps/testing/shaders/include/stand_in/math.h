// Mathematical functions. As in Metal they are plain overloads, so a call with mixed types is ambiguous.
#pragma once
#include <stand_in/traits.h>

namespace metal {
// Each macro defines a function for scalars from a float expression in a, b and c, and for vectors by component.
#define STAND_IN_LIFT_1(name)                                                          \
  template <class T, int N, bool P>                                                    \
  auto name(vec<T, N, P> a) {                                                          \
    return vec<decltype(name(a.x)), N>::generate([&](int i) { return name(a[i]); });   \
  }
#define STAND_IN_LIFT_2(name)                                                          \
  template <class T, int N, bool P>                                                    \
  auto name(vec<T, N, P> a, enable_if_t<N != 0, vec<T, N>> b) {                        \
    return vec<T, N>::generate([&](int i) { return name(a[i], b[i]); });               \
  }
#define STAND_IN_LIFT_3(name)                                                          \
  template <class T, int N, bool P, class Same = vec<T, N>>                            \
  auto name(vec<T, N, P> a, enable_if_t<true, Same> b, enable_if_t<true, Same> c) {    \
    return Same::generate([&](int i) { return name(a[i], b[i], c[i]); });              \
  }
#define STAND_IN_MATH_1(name, expression)                \
  inline float name(float a) { return expression; }      \
  inline half name(half a) { return half(name(float(a))); } \
  STAND_IN_LIFT_1(name)
#define STAND_IN_MATH_2(name, expression)                                     \
  inline float name(float a, float b) { return expression; }                  \
  inline half name(half a, half b) { return half(name(float(a), float(b))); } \
  STAND_IN_LIFT_2(name)
#define STAND_IN_MATH_3(name, expression)                                                       \
  inline float name(float a, float b, float c) { return expression; }                           \
  inline half name(half a, half b, half c) { return half(name(float(a), float(b), float(c))); } \
  STAND_IN_LIFT_3(name)
#define STAND_IN_PREDICATE(name, expression)          \
  inline bool name(float a) { return expression; }    \
  inline bool name(half a) { return name(float(a)); } \
  STAND_IN_LIFT_1(name)
#define STAND_IN_LIBM_1(name) STAND_IN_MATH_1(name, __builtin_##name##f(a))
#define STAND_IN_LIBM_2(name) STAND_IN_MATH_2(name, __builtin_##name##f(a, b))

#define STAND_IN_INTEGER_MATH(T)                                                        \
  constexpr T abs(T a) { return a < 0 ? -a : a; }                                       \
  constexpr T min(T a, T b) { return b < a ? b : a; }                                   \
  constexpr T max(T a, T b) { return a < b ? b : a; }                                   \
  constexpr T clamp(T a, T low, T high) { return min(max(a, low), high); }              \
  constexpr ulong bits_of(T a) { return ulong(a) & ~0ul >> (64 - 8 * sizeof(T)); }      \
  constexpr T popcount(T a) { return __builtin_popcountl(bits_of(a)); }                 \
  constexpr T ctz(T a) { return a ? __builtin_ctzl(a) : 8 * sizeof(T); }                \
  constexpr T clz(T a) { return a ? __builtin_clzl(bits_of(a)) - (64 - 8 * sizeof(T)) : 8 * sizeof(T); } \
  constexpr T mulhi(T a, T b) { return T(__int128(a) * b >> 8 * sizeof(T)); }           \
  constexpr T extract_bits(T a, uint offset, uint count) {                              \
    return count ? T(T(ulong(a) << (8 * sizeof(T) - offset - count)) >> (8 * sizeof(T) - count)) : 0; \
  }
STAND_IN_EACH_INTEGER(STAND_IN_INTEGER_MATH)

STAND_IN_LIBM_1(acos) STAND_IN_LIBM_1(acosh) STAND_IN_LIBM_1(asin) STAND_IN_LIBM_1(asinh) STAND_IN_LIBM_1(atan)
STAND_IN_LIBM_1(atanh) STAND_IN_LIBM_1(ceil) STAND_IN_LIBM_1(cos) STAND_IN_LIBM_1(cosh) STAND_IN_LIBM_1(exp)
STAND_IN_LIBM_1(exp2) STAND_IN_LIBM_1(exp10) STAND_IN_LIBM_1(fabs) STAND_IN_LIBM_1(floor) STAND_IN_LIBM_1(log)
STAND_IN_LIBM_1(log2) STAND_IN_LIBM_1(log10) STAND_IN_LIBM_1(rint) STAND_IN_LIBM_1(round) STAND_IN_LIBM_1(sin)
STAND_IN_LIBM_1(sinh) STAND_IN_LIBM_1(sqrt) STAND_IN_LIBM_1(tan) STAND_IN_LIBM_1(tanh) STAND_IN_LIBM_1(trunc)
STAND_IN_LIBM_2(atan2) STAND_IN_LIBM_2(copysign) STAND_IN_LIBM_2(fdim) STAND_IN_LIBM_2(fmax) STAND_IN_LIBM_2(fmin)
STAND_IN_LIBM_2(fmod) STAND_IN_LIBM_2(nextafter) STAND_IN_LIBM_2(pow)
STAND_IN_MATH_1(abs, fabs(a))
STAND_IN_MATH_1(cospi, cos(M_PI_F * fmod(a, 2.f)))
STAND_IN_MATH_1(sinpi, sin(M_PI_F * fmod(a, 2.f)))
STAND_IN_MATH_1(tanpi, tan(M_PI_F * fmod(a, 1.f)))
STAND_IN_MATH_1(fract, fmin(a - floor(a), 0x1.FFFFFEp-1f))
STAND_IN_MATH_1(rsqrt, 1 / sqrt(a))
STAND_IN_MATH_1(saturate, fmin(fmax(a, 0.f), 1.f))
STAND_IN_MATH_1(sign, a != a ? 0.f : a == 0 ? a : copysign(1.f, a))
STAND_IN_MATH_2(divide, a / b)
STAND_IN_MATH_2(max, fmax(a, b))
STAND_IN_MATH_2(min, fmin(a, b))
STAND_IN_MATH_2(powr, a < 0 ? NAN : pow(a, b))
STAND_IN_MATH_2(step, b < a ? 0.f : 1.f)
STAND_IN_MATH_3(clamp, fmin(fmax(a, b), c))
STAND_IN_MATH_3(fma, __builtin_fmaf(a, b, c))
STAND_IN_MATH_3(mix, a + (b - a) * c)
STAND_IN_PREDICATE(isfinite, __builtin_isfinite(a))
STAND_IN_PREDICATE(isinf, __builtin_isinf(a))
STAND_IN_PREDICATE(isnan, a != a)
STAND_IN_PREDICATE(signbit, __builtin_signbit(a))

inline bool isunordered(float a, float b) { return a != a || b != b; }
inline float ldexp(float a, int exponent) { return __builtin_ldexpf(a, exponent); }
inline float frexp(float a, int& exponent) { return __builtin_frexpf(a, &exponent); }
inline float sincos(float a, float& cosine) { return cosine = cos(a), sin(a); }

template <class T>
T select(T a, T b, bool take_b) { return take_b ? b : a; }
template <class T, int N>
vec<T, N> select(vec<T, N> a, vec<T, N> b, vec<bool, N> take_b) {
  return vec<T, N>::generate([&](int i) { return take_b[i] ? b[i] : a[i]; });
}
template <int N>
bool any(vec<bool, N> a) { return a.x || a.y || a[N - 2] || a[N - 1]; }
template <int N>
bool all(vec<bool, N> a) { return !any(!a); }
template <stand_in::floating T, int N, bool P, bool Q>
T dot(vec<T, N, P> a, vec<T, N, Q> b) {
  T sum = 0;
#pragma GCC unroll 4
  for (int i = 0; i < N; ++i) sum += a[i] * b[i];
  return sum;
}
template <class T, int N>
T length(vec<T, N> a) { return sqrt(dot(a, a)); }

// Both variants are the precise one here.
namespace precise { using namespace metal; }
namespace fast { using namespace metal; }
}  // namespace metal
