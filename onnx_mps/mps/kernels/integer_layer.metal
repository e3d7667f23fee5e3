// What stands before and behind the float product of an 8-bit layer, whose operands are whole numbers.

#include "byte_weights.h"
#include "dynamic_range.h"

constant constexpr long FLOAT_BIAS = 1;
constant constexpr long FLOORED_BIAS = 2;
constant constexpr long INTEGER_BIAS = 3;

// The first `sizes[2]` threads, in whole threadgroups, round a spread of x each. The others convert the weights.
// The input's scale is left behind the ranges.
kernel void integer_layer(
    device float* x_steps [[buffer(0)]],
    device float* weight_steps [[buffer(1)]],
    device float* ranges [[buffer(2)]],
    device const T* x [[buffer(3)]],
    device const void* codes [[buffer(4)]],
    device const void* zeros [[buffer(5)]],
    constant long* sizes [[buffer(6)]],
    constant long* layout [[buffer(7)]],
    constant float& fixed_scale [[buffer(8)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  threadgroup float lows[GROUP];
  threadgroup float highs[GROUP];
  if (index >= uint(sizes[2])) {
    dequantize_run(weight_steps, codes, codes, zeros, layout, (index - uint(sizes[2])) * RUN, false);
    return;
  }
  const uint first = first_of_spread(index, place), count = uint(sizes[0]);
  float values[SPREAD];
  load_spread(values, x, first, count);
  const bool is_fixed = fixed_scale != 0.0f;
  const Steps steps = steps_of(lows, highs, ranges, uint(sizes[1]), place);
  if (index == 0) ranges[2 * GROUP] = is_fixed ? fixed_scale : steps.scale;
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) {
    values[j] = is_fixed ? rint(values[j] / fixed_scale) : code_of(values[j], steps) - steps.zero;
  }
  store_spread(x_steps, values, first, count);
}

// One thread per spread of elements. `out` may be `sums`. `sizes` holds the number of features, the distance between
// two, the number of scales, whether those are float32, the kind of bias, and the number of elements.
kernel void scale_sums(
    device T* out [[buffer(0)]],
    device const float* sums [[buffer(1)]],
    device const float* ranges [[buffer(2)]],
    device const void* scales [[buffer(3)]],
    device const void* bias [[buffer(4)]],
    constant long* sizes [[buffer(5)]],
    constant float& result_scale [[buffer(6)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  const uint first = first_of_spread(index, place), count = uint(sizes[5]);
  const long bias_kind = sizes[4];
  const float input_scale = ranges[2 * GROUP];
  float values[SPREAD];
  load_spread(values, sums, first, count);
#pragma unroll
  for (uint j = 0; j < SPREAD; ++j) {
    const uint feature = quotient_mod(first + j * GROUP, uint(sizes[1]), uint(sizes[0]));
    const float step = input_scale * scale_at(scales, sizes[2] == 1 ? 0u : feature, sizes[3] != 0);
    float sum = rint(values[j]);
    if (bias_kind == FLOORED_BIAS) sum += floor(float(((device const T*)bias)[feature]) / step);
    if (bias_kind == INTEGER_BIAS) sum += float(((device const int*)bias)[feature]);
    // Volatile, so that it is rounded before the bias is added, as in the file.
    volatile float scaled = sum * step;
    float value = scaled;
    if (result_scale != 0.0f) {
      const float code = rint(sum * (step / result_scale));
      if (rint(value / result_scale) != code) value = code * result_scale;
    }
    values[j] = bias_kind == FLOAT_BIAS ? value + float(((device const T*)bias)[feature]) : value;
  }
  store_spread(out, values, first, count);
}
