// QuantizeLinear and DequantizeLinear in one.

#include "spread.h"

// One thread per spread of elements. `steps` holds the scale, and the lowest and highest multiple of it.
kernel void fake_quantize(
    device T* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    constant long& count [[buffer(2)]],
    constant float* steps [[buffer(3)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  const uint first = first_of_spread(index, place);
  float values[SPREAD];
  load_spread(values, x, first, uint(count));
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) values[j] = fmin(fmax(rint(values[j] / steps[0]), steps[1]), steps[2]) * steps[0];
  store_spread(out, values, first, uint(count));
}
