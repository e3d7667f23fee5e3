// Atomics. One thread runs at a time, so plain reads and writes serve.
#pragma once
#include <stand_in/traits.h>

namespace metal {
enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(stand_in::one_of<T, int, uint, float, bool>, "every Mac has atomics only for int, uint, float, bool");
  using value_type = T;
  alignas(4) T stored;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;
using atomic_bool = atomic<bool>;

template <class T>
T atomic_load_explicit(const atomic<T>* object, memory_order) { return object->stored; }
template <class T>
void atomic_store_explicit(atomic<T>* object, typename atomic<T>::value_type b, memory_order) { object->stored = b; }
template <class T>
bool atomic_compare_exchange_weak_explicit(atomic<T>* object, T* expected, typename atomic<T>::value_type desired,
                                           memory_order, memory_order) {
  const bool same = __builtin_memcmp(&object->stored, expected, sizeof(T)) == 0;
  same ? object->stored = desired : *expected = object->stored;
  return same;
}

#define STAND_IN_ATOMIC(name, Kind, expression)                                                \
  template <stand_in::Kind T>                                                                  \
  T atomic_##name##_explicit(atomic<T>* object, typename atomic<T>::value_type b, memory_order) { \
    const T a = object->stored;                                                                \
    object->stored = expression;                                                               \
    return a;                                                                                  \
  }
STAND_IN_ATOMIC(exchange, scalar, b)
STAND_IN_ATOMIC(fetch_add, scalar, a + b)
STAND_IN_ATOMIC(fetch_sub, scalar, a - b)
STAND_IN_ATOMIC(fetch_and, integer, a & b)
STAND_IN_ATOMIC(fetch_or, integer, a | b)
STAND_IN_ATOMIC(fetch_xor, integer, a ^ b)
STAND_IN_ATOMIC(fetch_min, integer, b < a ? b : a)
STAND_IN_ATOMIC(fetch_max, integer, a < b ? b : a)
}  // namespace metal
