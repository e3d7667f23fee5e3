// A convolution, its bias, then a chain whose first operand is their result.
#include "chain.h"

// As in convolution.py.
enum Setting {
  IS_SUMMED, HAS_BIAS, CHANNELS, HEIGHT, WIDTH, INPUT_CHANNELS, INPUT_HEIGHT, INPUT_WIDTH, GROUP_CHANNELS, GROUP_INPUTS,
  KERNEL_HEIGHT, KERNEL_WIDTH, STRIDE_Y, STRIDE_X, PADDING_Y, PADDING_X, DILATION_Y, DILATION_X
};
#define SETTING(name) int(settings[name])

// `image` starts at the first channel of the group, and `weight` at the filter.
inline float weighted_sum(
    device const Result* image, device const Result* weight, constant long* settings, int top, int left) {
  const int height = SETTING(INPUT_HEIGHT), width = SETTING(INPUT_WIDTH), inputs = SETTING(GROUP_INPUTS);
  const int rows = SETTING(KERNEL_HEIGHT), columns = SETTING(KERNEL_WIDTH);
  float sum = 0.0f;
  for (int i = 0, y = top; i < rows; ++i, y += SETTING(DILATION_Y)) {
    for (int j = 0, x = left; j < columns; ++j, x += SETTING(DILATION_X)) {
      if (uint(y) >= uint(height) || uint(x) >= uint(width)) continue;
      const int pixel = y * width + x, tap = i * columns + j;
      sum += float(image[pixel]) * float(weight[tap]);
#pragma unroll 8
      for (int k = 1; k < inputs; ++k) {
        sum += float(image[pixel + k * height * width]) * float(weight[tap + k * rows * columns]);
      }
    }
  }
  return sum;
}

// The same for a group of one channel. Without the innermost loop, a row's loads need not wait for each other.
inline float depthwise_sum(
    device const Result* image, device const Result* weight, constant long* settings, int top, int left) {
  const int height = SETTING(INPUT_HEIGHT), width = SETTING(INPUT_WIDTH), columns = SETTING(KERNEL_WIDTH);
  float sum = 0.0f;
  for (int i = 0, y = top; i < SETTING(KERNEL_HEIGHT); ++i, y += SETTING(DILATION_Y), weight += columns) {
    if (uint(y) >= uint(height)) continue;
    device const Result* pixels = image + y * width;
#pragma unroll 5
    for (int j = 0; j < columns; ++j) {
      const int x = left + j * SETTING(DILATION_X);
      if (uint(x) < uint(width)) sum += float(pixels[x]) * float(weight[j]);
    }
  }
  return sum;
}

// A thread sums one element. With IS_SUMMED, torch has left the sums in `result`, and a thread finishes a batch of them.
kernel void strided_convolution(
    device Result* result [[buffer(0)]],
    device const Result* images [[buffer(1)]],
    device const Result* weight [[buffer(2)]],
    device const Result* bias [[buffer(3)]],
    constant long* settings [[buffer(4)]],
    constant long* layout [[buffer(5)]],
    constant float* numbers [[buffer(6)]],
$buffers
    uint position [[thread_position_in_grid]]) {
  // A row of the layout is one channel of one sample.
  const uint length = ROW_LENGTH, lanes = SETTING(IS_SUMMED) ? (length + BATCH - 1) / BATCH : length;
  const uint row = position / lanes, lane = position - row * lanes;
  const uint sample = position / (lanes * uint(SETTING(CHANNELS))), channel = row - sample * uint(SETTING(CHANNELS));
  const float offset = SETTING(HAS_BIAS) ? float(bias[channel]) : -0.0f;
  device Result* plane = result + row * length;
  uint starts[OPERANDS + 1];
  find_row(layout, row, starts);

  if (SETTING(IS_SUMMED)) {
    Elements loaded[BATCH];
    float values[BATCH];
#pragma unroll
    for (uint i = 0; i < BATCH; ++i) {
      const uint pixel = column_or_first(lane, i, lanes, length);
      loaded[i] = ELEMENTS_AT(pixel);
      loaded[i].slot0 = float(plane[pixel]) + offset;
    }
#pragma unroll
    for (uint i = 0; i < BATCH; ++i) values[i] = chain(numbers, loaded[i]);
#pragma unroll
    for (uint i = 0; i < BATCH; ++i) {
      if (lane + i * lanes < length) plane[lane + i * lanes] = Result(values[i]);
    }
    return;
  }

  const uint y = lane / uint(SETTING(WIDTH)), x = lane - y * uint(SETTING(WIDTH));
  const uint group = channel / uint(SETTING(GROUP_CHANNELS)), inputs = uint(SETTING(GROUP_INPUTS));
  const uint first = sample * uint(SETTING(INPUT_CHANNELS)) + group * inputs;
  device const Result* image = images + first * uint(SETTING(INPUT_HEIGHT) * SETTING(INPUT_WIDTH));
  device const Result* taps = weight + channel * inputs * uint(SETTING(KERNEL_HEIGHT) * SETTING(KERNEL_WIDTH));
  const int top = int(y) * SETTING(STRIDE_Y) - SETTING(PADDING_Y);
  const int left = int(x) * SETTING(STRIDE_X) - SETTING(PADDING_X);
  Elements elements = ELEMENTS_AT(lane);
  elements.slot0 = offset + (inputs == 1 ? depthwise_sum(image, taps, settings, top, left)
                                         : weighted_sum(image, taps, settings, top, left));
  plane[lane] = Result(chain(numbers, elements));
}
