// Vector types, which Metal knows without any include.
#pragma once
#include <stand_in/scalars.h>

namespace stand_in {
template <class T, int N>
struct components;
template <class T>
struct components<T, 2> { T x, y; };
template <class T>
struct components<T, 3> { T x, y, z; };
template <class T>
struct components<T, 4> { T x, y, z, w; };

template <class T, int... Picks>
struct selection;

constexpr int aligned_width(int n) { return n == 3 ? 4 : n; }
}  // namespace stand_in

namespace metal {
#define STAND_IN_VECTOR_ARITHMETIC(op)                                 \
  friend constexpr vec operator op(vec a, vec b) {                     \
    return generate([&](int i) { return a[i] op b[i]; });              \
  }                                                                    \
  constexpr vec& operator op##=(vec b) { return *this = *this op b; }
#define STAND_IN_VECTOR_COMPARISON(op)                                 \
  friend constexpr auto operator op(vec a, vec b) {                    \
    return vec<bool, N>::generate([&](int i) { return a[i] op b[i]; }); \
  }
#define STAND_IN_VECTOR_UNARY(op)                                      \
  constexpr vec operator op() const {                                  \
    return generate([&](int i) { return op(*this)[i]; });              \
  }

template <class T, int N, bool Packed = false>
struct alignas(sizeof(T) * (Packed ? 1 : stand_in::aligned_width(N))) vec : stand_in::components<T, N> {
  vec() = default;
  constexpr vec(stand_in::scalar auto value) : vec(generate([&](int) { return value; })) {}
  template <class U, bool P>
  constexpr explicit(!__is_same(T, U)) vec(vec<U, N, P> other) : vec(generate([&](int i) { return other[i]; })) {}
  template <class... Parts>
    requires(sizeof...(Parts) > 1)
  constexpr vec(Parts... parts) : stand_in::components<T, N>{} {
    static_assert((width((Parts*)nullptr) + ...) == N, "wrong number of components for this vector");
    int filled = 0;
    (append(filled, parts), ...);
  }

  constexpr T& operator[](int i) {
    if constexpr (N > 3) if (i == 3) return this->w;
    if constexpr (N > 2) if (i == 2) return this->z;
    return i ? this->y : this->x;
  }
  constexpr T operator[](int i) const { return const_cast<vec&>(*this)[i]; }

  // The translator rewrites `v.zx` as `v.swizzle<2, 0>()`.
  template <int... Picks>
  constexpr stand_in::selection<T, Picks...> swizzle() const {
    static_assert(((Picks < N) && ...), "this vector has no such component");
    return {{(*this)[Picks]...}, const_cast<T*>(&this->x)};
  }

  static constexpr vec generate(auto component) {
    vec result{};
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) result[i] = T(component(i));
    return result;
  }

  STAND_IN_EACH_ARITHMETIC(STAND_IN_VECTOR_ARITHMETIC)
  STAND_IN_VECTOR_ARITHMETIC(%) STAND_IN_VECTOR_ARITHMETIC(<<) STAND_IN_VECTOR_ARITHMETIC(>>)
  STAND_IN_VECTOR_ARITHMETIC(&) STAND_IN_VECTOR_ARITHMETIC(|) STAND_IN_VECTOR_ARITHMETIC(^)
  STAND_IN_EACH_COMPARISON(STAND_IN_VECTOR_COMPARISON)
  STAND_IN_VECTOR_COMPARISON(&&) STAND_IN_VECTOR_COMPARISON(||)
  STAND_IN_VECTOR_UNARY(-) STAND_IN_VECTOR_UNARY(~) STAND_IN_VECTOR_UNARY(!)

 private:
  static constexpr int width(const void*) { return 1; }
  template <class U, int M, bool P>
  static constexpr int width(const vec<U, M, P>*) { return M; }
  constexpr void append(int& filled, stand_in::scalar auto part) { (*this)[filled++] = T(part); }
  template <class U, int M, bool P>
  constexpr void append(int& filled, vec<U, M, P> part) {
    for (int i = 0; i < M; ++i) (*this)[filled++] = T(part[i]);
  }
};

template <class T, int N>
using packed_vec = vec<T, N, true>;
}  // namespace metal

// Some components of a vector. Assigning to it on the spot writes them back; a named copy is on its own.
template <class T, int... Picks>
struct stand_in::selection : metal::vec<T, sizeof...(Picks)> {
  using values = metal::vec<T, sizeof...(Picks)>;
  T* source;
  constexpr void operator=(values other) & { values::operator=(other); }
  void operator=(values other) && {
    int i = 0;
    ((source[Picks] = other[i++]), ...);
  }
  void operator=(const selection& other) && { static_cast<selection&&>(*this) = values(other); }
#define STAND_IN_SELECTION_UPDATE(op)                                                         \
  void operator op##=(values other) & { *this = *this op other; }                             \
  void operator op##=(values other) && { static_cast<selection&&>(*this) = *this op other; }
  STAND_IN_EACH_ARITHMETIC(STAND_IN_SELECTION_UPDATE)
};

#define STAND_IN_VECTORS_OF_WIDTH(T, N) \
  using T##N = metal::vec<T, N>;        \
  using packed_##T##N = metal::packed_vec<T, N>;
#define STAND_IN_VECTORS(T) \
  STAND_IN_VECTORS_OF_WIDTH(T, 2) STAND_IN_VECTORS_OF_WIDTH(T, 3) STAND_IN_VECTORS_OF_WIDTH(T, 4)
#define STAND_IN_EACH_INTEGER(define) \
  define(char) define(uchar) define(short) define(ushort) define(int) define(uint) define(long) define(ulong)
STAND_IN_EACH_INTEGER(STAND_IN_VECTORS)
STAND_IN_VECTORS(bool) STAND_IN_VECTORS(half) STAND_IN_VECTORS(bfloat) STAND_IN_VECTORS(float)
