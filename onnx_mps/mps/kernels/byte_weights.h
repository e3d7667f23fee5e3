// Weights of one byte an element, with a scale for the whole tensor or for each channel.

#include "integers.h"

// `layout` holds the number of elements and of channels, the distance between two channels, the value of the sign bit,
// whether there are zero points, and whether the scales are float32.
// Without `applies_scales`, only the zero points are taken off.
template <typename Stored>
inline void dequantize_run(
    device Stored* out,
    device const void* codes,
    device const void* scales,
    device const void* zeros,
    constant long* layout,
    uint first,
    bool applies_scales) {
  const uint count = min(uint(layout[0]) - first, uint(RUN));
  const uint channels = uint(layout[1]);
  const uint distance = uint(layout[2]);
  IntegerType type;
  type.bits = 8;
  type.sign = int(layout[3]);
  const bool has_zeros = layout[4] != 0;
  const bool is_wide = layout[5] != 0;

  // Apple's compiler gets the remainder of a quotient wrong unless the quotient is volatile.
  volatile uint slice = first / distance;
  uint channel = slice % channels;
  uint left = distance - (first - slice * distance);
  int code[RUN];
  float value[RUN];
  load_integers(code, codes, first, count, type);
  for (uint j = 0; j < RUN; ++j) {
    const int zero = has_zeros ? extend_sign(((device const uchar*)zeros)[channel], type) : 0;
    value[j] = float(code[j] - zero) * (applies_scales ? scale_at(scales, channel, is_wide) : 1.0f);
    if (--left == 0) {
      left = distance;
      channel = channel + 1 == channels ? 0 : channel + 1;
    }
  }
  store_run(out, first, count, value);
}
