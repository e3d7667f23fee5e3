// Each function gives one element of a tensor that is never stored. lookups.py describes the settings.

template <typename Element>
inline float shared_at(device const Element* table, constant long* settings, uint index) {
  return float(table[index >> uint(settings[0])]);
}

inline float packed_at(device const uchar* table, constant long* settings, uint index) {
  const uint code = index >> uint(settings[0]), bits = uint(settings[1]), per_byte_log2 = uint(settings[2]);
  return float((uint(table[code >> per_byte_log2]) >> ((code * bits) & 7u)) & ((1u << bits) - 1u));
}

enum Setting {
  CHANNELS, HEIGHT, WIDTH, INPUT_CHANNELS, INPUT_HEIGHT, INPUT_WIDTH, GROUP_CHANNELS, GROUP_INPUTS,
  KERNEL_HEIGHT, KERNEL_WIDTH, STRIDE_Y, STRIDE_X, PADDING_Y, PADDING_X, DILATION_Y, DILATION_X
};
#define SETTING(name) int(settings[name])

template <typename Element>
inline float convolved_at(
    device const Element* images, device const Element* weight, constant long* settings, uint index) {
  // Each quotient is taken from the index itself, since Apple's compiler gets (x / A) % B wrong.
  const uint area = uint(SETTING(HEIGHT) * SETTING(WIDTH)), line = index / uint(SETTING(WIDTH));
  const uint plane = index / area, sample = index / (area * uint(SETTING(CHANNELS)));
  const uint channel = plane - sample * uint(SETTING(CHANNELS));
  const int top = int(line - plane * uint(SETTING(HEIGHT))) * SETTING(STRIDE_Y) - SETTING(PADDING_Y);
  const int left = int(index - line * uint(SETTING(WIDTH))) * SETTING(STRIDE_X) - SETTING(PADDING_X);

  const int height = SETTING(INPUT_HEIGHT), width = SETTING(INPUT_WIDTH), inputs = SETTING(GROUP_INPUTS);
  const int rows = SETTING(KERNEL_HEIGHT), columns = SETTING(KERNEL_WIDTH);
  const uint first = sample * uint(SETTING(INPUT_CHANNELS)) + channel / uint(SETTING(GROUP_CHANNELS)) * uint(inputs);
  device const Element* image = images + first * uint(height * width);
  device const Element* taps = weight + channel * uint(inputs * rows * columns);
  float sum = 0.0f;
  for (int i = 0, y = top; i < rows; ++i, y += SETTING(DILATION_Y), taps += columns) {
    if (uint(y) >= uint(height)) continue;
    device const Element* pixels = image + y * width;
    if (inputs == 1) {  // without the innermost loop, a row's loads need not wait for each other
#pragma unroll 5
      for (int j = 0; j < columns; ++j) {
        const int x = left + j * SETTING(DILATION_X);
        if (uint(x) < uint(width)) sum += float(pixels[x]) * float(taps[j]);
      }
      continue;
    }
    for (int j = 0, x = left; j < columns; ++j, x += SETTING(DILATION_X)) {
      if (uint(x) >= uint(width)) continue;
#pragma unroll 8
      for (int k = 0; k < inputs; ++k) sum += float(pixels[x + k * height * width]) * float(taps[j + k * rows * columns]);
    }
  }
  return sum;
}
