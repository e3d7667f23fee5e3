#include "dynamic_range.h"

// One thread per spread of elements, in whole threadgroups.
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
  const uint first = first_of_spread(index, place), count = uint(sizes[0]);
  float values[SPREAD];
  load_spread(values, x, first, count);
  const Steps steps = steps_of(lows, highs, ranges, uint(sizes[1]), place);
  if (index == 0) {
    scale[0] = steps.scale;
    zero[0] = uchar(int(steps.zero));
  }
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) {
    if (first + j * GROUP < count) codes[first + j * GROUP] = uchar(int(fmax(code_of(values[j], steps), 0.0f)));
  }
}
