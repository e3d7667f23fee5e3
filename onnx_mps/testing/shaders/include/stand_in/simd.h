// Barriers, and functions across the 32 lanes of a SIMD group.
#pragma once
#include <stand_in/math.h>
#include <stand_in/runtime.h>

namespace stand_in {
template <class T>
Meeting& share(T value, int line) {
  static_assert(!one_of<T, long, ulong, bfloat> && sizeof(T) <= 16, "SIMD functions take no 64-bit type or bfloat");
  __builtin_memcpy(lane_value(), &value, sizeof(T));
  return meet_lanes(line);
}

// An absent lane yields garbage: NaN, so that it shows, but integer 0, on which torch's own int64 sum relies.
template <class T>
T read_lane(const Meeting& meeting, uint lane) {
  T value = T(0);
  if (lane < simd_width && meeting.present >> lane & 1)
    __builtin_memcpy(&value, meeting.values[lane], sizeof(T));
  else if constexpr (!requires { ~value; } || one_of<T, float2, float3, float4, half2, half3, half4>)
    value = T(NAN);
  return value;
}

template <class T>
T fold(const Meeting& meeting, uint lanes, auto combine) {
  T total = read_lane<T>(meeting, __builtin_ctz(lanes));
  while (lanes &= lanes - 1) total = T(combine(total, read_lane<T>(meeting, __builtin_ctz(lanes))));
  return total;
}

template <class T>
T reduce(T value, int line, auto combine) {
  Meeting& meeting = share(value, line);
  T& result = *reinterpret_cast<T*>(meeting.result);
  if (!meeting.has_result) result = fold<T>(meeting, meeting.present, combine);
  meeting.has_result = true;
  return result;
}

template <class T>
T prefix_sum(T value, int line, uint count) {
  const Meeting& meeting = share(value, line);
  const uint lanes = meeting.present & ((1ul << count) - 1);
  return lanes ? fold<T>(meeting, lanes, [](T a, T b) { return a + b; }) : T(0);
}
}  // namespace stand_in

namespace metal {
#define STAND_IN_LINE int line = __builtin_LINE()

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags) { stand_in::wait_for_threadgroup(); }
inline void simdgroup_barrier(mem_flags, STAND_IN_LINE) { stand_in::meet_lanes(line); }

#define STAND_IN_REDUCTION(name, expression)                                   \
  template <class T>                                                           \
  T simd_##name(T value, STAND_IN_LINE) {                                      \
    return stand_in::reduce(value, line, [](T a, T b) { return expression; }); \
  }
STAND_IN_REDUCTION(sum, a + b)
STAND_IN_REDUCTION(product, a * b)
STAND_IN_REDUCTION(min, min(a, b))
STAND_IN_REDUCTION(max, max(a, b))
STAND_IN_REDUCTION(and, a & b)
STAND_IN_REDUCTION(or, a | b)
STAND_IN_REDUCTION(xor, a ^ b)

// Past either end of the group, a lane keeps its own value.
#define STAND_IN_SHUFFLE(name, source)                                                       \
  template <class T>                                                                         \
  T simd_##name(T value, ushort n, STAND_IN_LINE) {                                          \
    const uint lane = stand_in::current_lane();                                              \
    return stand_in::read_lane<T>(stand_in::share(value, line), source);                     \
  }
STAND_IN_SHUFFLE(shuffle, n)
STAND_IN_SHUFFLE(broadcast, n)
STAND_IN_SHUFFLE(shuffle_xor, lane ^ n)
STAND_IN_SHUFFLE(shuffle_up, lane >= n ? lane - n : lane)
STAND_IN_SHUFFLE(shuffle_down, lane + n < stand_in::simd_width ? lane + n : lane)

template <class T>
T simd_shuffle_and_fill_down(T value, T fill, ushort n, STAND_IN_LINE) {
  const uint source = stand_in::current_lane() + n;
  const T shuffled = simd_shuffle(value, source % stand_in::simd_width, line);
  const T filled = simd_shuffle(fill, source % stand_in::simd_width, line);
  return source < stand_in::simd_width ? shuffled : filled;
}
template <class T>
T simd_broadcast_first(T value, STAND_IN_LINE) {
  return stand_in::reduce(value, line, [](T first, T) { return first; });
}
template <class T>
T simd_prefix_inclusive_sum(T value, STAND_IN_LINE) {
  return stand_in::prefix_sum(value, line, stand_in::current_lane() + 1);
}
template <class T>
T simd_prefix_exclusive_sum(T value, STAND_IN_LINE) {
  return stand_in::prefix_sum(value, line, stand_in::current_lane());
}

struct simd_vote {
  using vote_t = ulong;
  vote_t lanes;
  explicit operator vote_t() const { return lanes; }
};
inline simd_vote simd_ballot(bool vote, STAND_IN_LINE) { return {simd_or(uint(vote) << stand_in::current_lane(), line)}; }
inline bool simd_any(bool vote, STAND_IN_LINE) { return simd_or(vote, line); }
inline bool simd_all(bool vote, STAND_IN_LINE) { return simd_and(vote, line); }
inline bool simd_is_first(STAND_IN_LINE) {
  const uint lane = stand_in::current_lane();
  return simd_broadcast_first(lane, line) == lane;
}
}  // namespace metal
