// Rounding a tensor to 256 steps that span its own range, in two launches. `find_ranges` leaves a range for each
// threadgroup. Every threadgroup of the second launch joins those for itself, which is cheaper than a third launch.

#include "spread.h"

struct Steps {
  float scale;
  float zero;
};

// Joins the ranges of a whole threadgroup, and leaves the result in the first places of `lows` and `highs`.
inline void join_ranges(threadgroup float* lows, threadgroup float* highs, float low, float high, uint place) {
  lows[place] = low;
  highs[place] = high;
  for (uint distance = GROUP / 2; distance > 0; distance /= 2) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (place < distance) {
      lows[place] = fmin(lows[place], lows[place + distance]);
      highs[place] = fmax(highs[place], highs[place + distance]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline Steps steps_between(float low, float high) {
  const float span = high - low;
  Steps steps;
  steps.scale = span == 0.0f ? 1.0f : span / 255.0f;
  steps.zero = rint(-(low / steps.scale));
  return steps;
}

inline Steps steps_of(
    threadgroup float* lows, threadgroup float* highs, device const float* ranges, uint count, uint place) {
  const bool has_range = place < count;
  join_ranges(lows, highs, has_range ? ranges[2 * place] : 0.0f, has_range ? ranges[2 * place + 1] : 0.0f, place);
  return steps_between(lows[0], highs[0]);
}

// A NaN stays one.
inline float code_of(float value, Steps steps) {
  const float code = rint(value / steps.scale) + steps.zero;
  return code < 0.0f ? 0.0f : (code > 255.0f ? 255.0f : code);
}

// `sizes` holds the number of elements, and of ranges, which is at most GROUP. Every range includes zero.
kernel void find_ranges(
    device float* ranges [[buffer(0)]],
    device const T* x [[buffer(1)]],
    constant long* sizes [[buffer(2)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  threadgroup float lows[GROUP];
  threadgroup float highs[GROUP];
  float low = 0.0f;
  float high = 0.0f;
  const uint count = uint(sizes[0]);
  for (uint first = first_of_spread(index, place); first < count; first += uint(sizes[1]) * GROUP * SPREAD) {
    float values[SPREAD];
    load_spread(values, x, first, count);
    for (uint j = 0; j < SPREAD; ++j) {
      low = fmin(low, values[j]);
      high = fmax(high, values[j]);
    }
  }
  join_ranges(lows, highs, low, high, place);
  if (place == 0) {
    ranges[2 * (index / GROUP)] = lows[0];
    ranges[2 * (index / GROUP) + 1] = highs[0];
  }
}
