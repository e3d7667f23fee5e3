#include "granularity.h"

// One thread per run of elements.
kernel void dequantize(
    device T* out [[buffer(0)]],
    device const void* codes [[buffer(1)]],
    device const T* scales [[buffer(2)]],
    device const void* zeros [[buffer(3)]],
    constant long& elements [[buffer(4)]],
    constant long* granularity [[buffer(5)]],
    constant long* code_type [[buffer(6)]],
    constant long* zero_type [[buffer(7)]],
    uint run_index [[thread_position_in_grid]]) {
  const uint first = run_index * RUN;
  const uint count = min(uint(elements) - first, uint(RUN));
  int code[RUN];
  int zero[RUN];
  float value[RUN];
  load_integers(code, codes, first, count, integer_type(code_type));
  load_parameters(value, zero, scales, zeros, integer_type(zero_type), first, count, granularity_of(granularity));
  for (uint j = 0; j < RUN; ++j) value[j] *= float(int(uint(code[j]) - uint(zero[j])));
  store_run(out, first, count, value);
}
