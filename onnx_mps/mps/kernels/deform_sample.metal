// DeformConv's sampling, for up to three spatial axes. The grid is (output position, kernel tap and block of channels,
// offset group of a batch): a block's CHANNELS channels share the sampling position.
// `axes` holds six numbers for each spatial axis, in the order of the constants below.

#include "common.h"

constant constexpr uint CHANNELS = 8;
constant constexpr uint LENGTH = 0, OUTPUTS = 1, TAPS = 2, STRIDE = 3, PAD = 4, DILATION = 5, FIELDS = 6;

// `sizes` holds the rank, the channels of a group, and the numbers of inputs, taps and outputs of one channel.
kernel void deform_sample(
    device T* columns [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const T* offset [[buffer(2)]],
    device const T* mask [[buffer(3)]],
    constant long* sizes [[buffer(4)]],
    constant long* axes [[buffer(5)]],
    constant long& has_mask [[buffer(6)]],
    uint3 position [[thread_position_in_grid]]) {
  const uint rank = uint(sizes[0]), channels = uint(sizes[1]), taps = uint(sizes[3]);
  const long inputs = sizes[2], outputs = sizes[4];
  const uint tap = position.y % taps;
  const uint first_channel = position.y / taps * CHANNELS;
  const uint block = min(CHANNELS, channels - first_channel);
  const long group_tap = long(position.z) * taps + tap;

  // Counted from the last axis.
  int lower[3] = {0, 0, 0};
  float fraction[3] = {0.0f, 0.0f, 0.0f};
  int lengths[3] = {1, 1, 1};
  uint outputs_after = 1, taps_after = 1;
  for (uint i = 0; i < 3; ++i) {
    if (i < rank) {
      constant long* axis = axes + (rank - 1 - i) * FIELDS;
      const int output = int(quotient_mod(position.x, outputs_after, uint(axis[OUTPUTS])));
      const int step = int(quotient_mod(tap, taps_after, uint(axis[TAPS])));
      const float shift = float(offset[(group_tap * rank + rank - 1 - i) * outputs + position.x]);
      const float whole = floor(shift);
      lengths[i] = int(axis[LENGTH]);
      lower[i] = output * int(axis[STRIDE]) - int(axis[PAD]) + step * int(axis[DILATION]);
      lower[i] += int(min(max(whole, -1e9f), 1e9f));
      fraction[i] = shift - whole;
      outputs_after *= uint(axis[OUTPUTS]);
      taps_after *= uint(axis[TAPS]);
    }
  }

  const long channel = long(position.z) * channels + first_channel;
  float sums[CHANNELS] = {0.0f, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f, 0.0f};
  for (uint corner = 0; corner < (1u << rank); ++corner) {
    float weight = 1.0f;
    bool inside = true;
    uint index = 0, stride = 1;
    for (uint i = 0; i < 3; ++i) {
      const bool upper = ((corner >> i) & 1u) != 0;
      const int at = lower[i] + (upper ? 1 : 0);
      inside = inside && at >= 0 && at < lengths[i];
      weight *= upper ? fraction[i] : 1.0f - fraction[i];
      index += uint(at) * stride;
      stride *= uint(lengths[i]);
    }
    if (inside) {
      device const T* source = x + channel * inputs + index;
      for (uint c = 0; c < CHANNELS; ++c) {
        if (c < block) {
          sums[c] += weight * float(source[c * inputs]);
        }
      }
    }
  }

  const float factor = has_mask != 0 ? float(mask[group_tap * outputs + position.x]) : 1.0f;
  device T* result = columns + (channel * taps + tap) * outputs + position.x;
  for (uint c = 0; c < CHANNELS; ++c) {
    if (c < block) {
      result[c * taps * outputs] = T(sums[c] * factor);
    }
  }
}
