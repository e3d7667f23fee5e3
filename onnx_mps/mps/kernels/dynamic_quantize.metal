// Rounding a tensor to 256 steps that span its own range, in two launches. `find_ranges` leaves a range for each
// threadgroup. Every threadgroup of the second launch joins those for itself, which is cheaper than a third launch.

#include "byte_weights.h"

constant constexpr uint GROUP = 256;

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

inline Steps steps_of(
    threadgroup float* lows, threadgroup float* highs, device const float* ranges, uint count, uint place) {
  const bool has_range = place < count;
  join_ranges(lows, highs, has_range ? ranges[2 * place] : 0.0f, has_range ? ranges[2 * place + 1] : 0.0f, place);
  const float span = highs[0] - lows[0];
  Steps steps;
  steps.scale = span == 0.0f ? 1.0f : span / 255.0f;
  steps.zero = rint(-(lows[0] / steps.scale));
  return steps;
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
  for (uint i = index; i < uint(sizes[0]); i += uint(sizes[1]) * GROUP) {
    const float value = float(x[i]);
    low = fmin(low, value);
    high = fmax(high, value);
  }
  join_ranges(lows, highs, low, high, place);
  if (place == 0) {
    ranges[2 * (index / GROUP)] = lows[0];
    ranges[2 * (index / GROUP) + 1] = highs[0];
  }
}

// One thread per run of elements, in whole threadgroups.
kernel void dynamic_quantize(
    device uchar* codes [[buffer(0)]],
    device float* scale [[buffer(1)]],
    device uchar* zero [[buffer(2)]],
    device const T* x [[buffer(3)]],
    device const float* ranges [[buffer(4)]],
    constant long* sizes [[buffer(5)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  threadgroup float lows[GROUP];
  threadgroup float highs[GROUP];
  const Steps steps = steps_of(lows, highs, ranges, uint(sizes[1]), place);
  if (index == 0) {
    scale[0] = steps.scale;
    zero[0] = uchar(int(steps.zero));
  }
  const uint first = (index - place) * RUN + place;
  for (uint i = first; i < min(first + RUN * GROUP, uint(sizes[0])); i += GROUP) {
    codes[i] = uchar(int(fmax(code_of(float(x[i]), steps), 0.0f)));
  }
}

// The first `sizes[2]` threads, in whole threadgroups, round a run of x each. The others dequantise the weights.
kernel void dynamic_operands(
    device T* rounded [[buffer(0)]],
    device T* weight [[buffer(1)]],
    device const T* x [[buffer(2)]],
    device const float* ranges [[buffer(3)]],
    device const void* codes [[buffer(4)]],
    device const void* scales [[buffer(5)]],
    device const void* zeros [[buffer(6)]],
    constant long* sizes [[buffer(7)]],
    constant long* layout [[buffer(8)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  threadgroup float lows[GROUP];
  threadgroup float highs[GROUP];
  if (index >= uint(sizes[2])) {
    dequantize_run(weight, codes, scales, zeros, layout, (index - uint(sizes[2])) * RUN);
    return;
  }
  const Steps steps = steps_of(lows, highs, ranges, uint(sizes[1]), place);
  const uint first = (index - place) * RUN + place;
  for (uint i = first; i < min(first + RUN * GROUP, uint(sizes[0])); i += GROUP) {
    rounded[i] = T((code_of(float(x[i]), steps) - steps.zero) * steps.scale);
  }
}
