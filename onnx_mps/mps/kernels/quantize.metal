#include "granularity.h"

// One thread per run of elements. The result takes two bytes an element if its range needs them, else one.
kernel void quantize(
    device void* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const T* scales [[buffer(2)]],
    device const void* zeros [[buffer(3)]],
    constant long& elements [[buffer(4)]],
    constant long* granularity [[buffer(5)]],
    constant long* zero_type [[buffer(6)]],
    constant float& lowest [[buffer(7)]],
    constant float& highest [[buffer(8)]],
    constant long& round_quotient [[buffer(9)]],
    uint run_index [[thread_position_in_grid]]) {
  const uint first = run_index * RUN;
  const uint count = min(uint(elements) - first, uint(RUN));
  float value[RUN];
  if (count == RUN) {
    for (uint j = 0; j < RUN; j += 4) widen(value + j, *(device const vec<T, 4>*)(x + first + j));
  } else {
    for (uint j = 0; j < RUN; ++j) value[j] = float(x[first + min(j, count - 1u)]);
  }

  float scale[RUN];
  int code[RUN];
  load_parameters(scale, code, scales, zeros, integer_type(zero_type), first, count, granularity_of(granularity));
  for (uint j = 0; j < RUN; ++j) {
    float quotient = value[j] / scale[j];
    if (round_quotient != 0) quotient = float(T(quotient));
    code[j] = int(fmin(fmax(rint(quotient) + float(code[j]), lowest), highest));
  }

  if (highest > 255.0f) {
    store_run((device ushort*)out, first, count, code);
  } else {
    store_run((device uchar*)out, first, count, code);
  }
}
