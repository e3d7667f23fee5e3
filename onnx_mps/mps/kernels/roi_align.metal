// The grid is (bin of a region, block of CHANNELS channels): a block's channels share the sampling positions.

constant constexpr uint CHANNELS = 8;

// Along one axis, sample i of `count` lies at start + (i + 0.5) * bin / count. Only first <= i < end can hit the image.
struct Samples {
  float start;
  float bin;
  float count;
  int first;
  int end;
};

struct Taps {
  uint low;
  uint high;
  float low_weight;
  float high_weight;
};

inline Samples plan(float from, float to, uint index, uint bins, uint length, long ratio, bool half_pixel) {
  Samples samples;
  samples.bin = (half_pixel ? to - from : max(to - from, 1.0f)) / float(bins);
  samples.start = from + float(index) * samples.bin;
  samples.count = ratio > 0 ? float(ratio) : ceil(samples.bin);
  samples.first = 0;
  samples.end = int(ratio);
  if (ratio <= 0 && samples.count >= 1.0f && samples.count < 1e9f) {
    // Skipping what lies outside keeps a wild region from stalling the GPU.
    const float density = samples.count / samples.bin;
    samples.first = int(clamp((-1.0f - samples.start) * density - 2.0f, 0.0f, samples.count));
    samples.end = int(clamp((float(length) - samples.start) * density + 2.0f, 0.0f, samples.count));
  }
  return samples;
}

inline Taps taps_of(Samples samples, int i, uint length) {
  const float position = samples.start + (float(i) + 0.5f) * samples.bin / samples.count;
  const bool inside = position >= -1.0f && position <= float(length);
  const float bounded = inside ? clamp(position, 0.0f, float(length - 1)) : 0.0f;
  Taps taps;
  taps.low = uint(bounded);
  taps.high = min(taps.low + 1, length - 1);
  taps.high_weight = bounded - float(taps.low);
  taps.low_weight = inside ? 1.0f - taps.high_weight : 0.0f;
  return taps;
}

// `sizes` holds the input's shape, then the output's height and width.
kernel void roi_align(
    device T* y [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const float* rois [[buffer(2)]],
    device const long* batch_indices [[buffer(3)]],
    constant long* sizes [[buffer(4)]],
    constant long& ratio [[buffer(5)]],
    constant float& scale [[buffer(6)]],
    constant long& half_pixel [[buffer(7)]],
    constant long& maximum [[buffer(8)]],
    uint2 position [[thread_position_in_grid]]) {
  const uint channels = uint(sizes[1]), height = uint(sizes[2]), width = uint(sizes[3]);
  const uint bins_high = uint(sizes[4]), bins_wide = uint(sizes[5]);
  const uint bins = bins_high * bins_wide;
  const uint region = position.x / bins;
  const uint bin = position.x % bins;
  const uint first_channel = position.y * CHANNELS;
  const uint block = min(CHANNELS, channels - first_channel);

  const bool centered = half_pixel != 0;
  const float shift = centered ? 0.5f : 0.0f;
  float corners[4];
  for (uint i = 0; i < 4; ++i) {
    // Rounded before the shift, as elsewhere: a fused multiply-add could change the number of samples.
    volatile float scaled = rois[4 * region + i] * scale;
    corners[i] = scaled - shift;
  }
  const Samples rows = plan(corners[1], corners[3], bin / bins_wide, bins_high, height, ratio, centered);
  const Samples columns = plan(corners[0], corners[2], position.x % bins_wide, bins_wide, width, ratio, centered);

  const long batch = batch_indices[region];
  const bool known = batch >= 0 && batch < sizes[0];
  const long plane = long(height) * width;
  device const T* source = x + ((known ? batch : 0) * channels + first_channel) * plane;

  // A sample outside the image counts as 0.
  const float count = max(rows.count, 0.0f) * max(columns.count, 0.0f);
  const bool all_visited = count > 0.0f && float(rows.end - rows.first) * float(columns.end - columns.first) == count;
  float pooled[CHANNELS];
  for (uint c = 0; c < CHANNELS; ++c) {
    pooled[c] = maximum != 0 && all_visited ? -INFINITY : 0.0f;
  }
  for (int i = rows.first; i < rows.end; ++i) {
    const Taps row = taps_of(rows, i, height);
    for (int j = columns.first; j < columns.end; ++j) {
      const Taps column = taps_of(columns, j, width);
      for (uint c = 0; c < CHANNELS; ++c) {
        if (c < block) {
          device const T* upper = source + c * plane + row.low * width;
          device const T* lower = source + c * plane + row.high * width;
          const float a = row.low_weight * column.low_weight * float(upper[column.low]);
          const float b = row.low_weight * column.high_weight * float(upper[column.high]);
          const float d = row.high_weight * column.low_weight * float(lower[column.low]);
          const float e = row.high_weight * column.high_weight * float(lower[column.high]);
          pooled[c] = maximum != 0 ? max(pooled[c], max(max(a, b), max(d, e))) : pooled[c] + (a + b + d + e);
        }
      }
    }
  }

  const float norm = maximum != 0 ? 1.0f : 1.0f / max(count, 1.0f);
  device T* result = y + (long(region) * channels + first_channel) * bins + bin;
  for (uint c = 0; c < CHANNELS; ++c) {
    if (c < block) {
      result[c * bins] = T(known ? pooled[c] * norm : NAN);
    }
  }
}
