#include "byte_weights.h"

// One thread per run of the weights, and after those one per element of the bias.
// `bias_layout` holds the number of its scales, whether it has zero points, and whether the scales are float32.
kernel void dequantize_layer(
    device T* weight [[buffer(0)]],
    device T* bias [[buffer(1)]],
    device const void* codes [[buffer(2)]],
    device const void* scales [[buffer(3)]],
    device const void* zeros [[buffer(4)]],
    device const void* bias_codes [[buffer(5)]],
    device const void* bias_scales [[buffer(6)]],
    device const void* bias_zeros [[buffer(7)]],
    constant long* layout [[buffer(8)]],
    constant long* bias_layout [[buffer(9)]],
    uint index [[thread_position_in_grid]]) {
  const uint runs = (uint(layout[0]) + RUN - 1) / RUN;
  if (index < runs) {
    dequantize_run(weight, codes, scales, zeros, layout, index * RUN, true);
    return;
  }
  const uint feature = index - runs;
  const uint channel = bias_layout[0] == 1 ? 0u : feature;
  const int zero = bias_layout[1] != 0 ? ((device const int*)bias_zeros)[channel] : 0;
  const float step = scale_at(bias_scales, channel, bias_layout[2] != 0);
  bias[feature] = T(float(int(((device const uint*)bias_codes)[feature] - uint(zero))) * step);
}
