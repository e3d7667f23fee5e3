// The grid is (bin of a region, channel).

struct Span {
  int first;
  int end;
};

inline Span span_of(float from, float to, float scale, uint index, uint bins, uint length) {
  const float start = round(from * scale);
  const float bin = max(round(to * scale) - start + 1.0f, 1.0f) / float(bins);
  Span span;
  span.first = int(min(max(floor(float(index) * bin) + start, 0.0f), float(length)));
  span.end = int(min(max(ceil(float(index + 1) * bin) + start, 0.0f), float(length)));
  return span;
}

// `sizes` holds the input's shape, then the output's height and width.
kernel void roi_pool(
    device T* y [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const float* rois [[buffer(2)]],
    constant long* sizes [[buffer(3)]],
    constant float& scale [[buffer(4)]],
    uint2 position [[thread_position_in_grid]]) {
  const uint height = uint(sizes[2]), width = uint(sizes[3]), bins_high = uint(sizes[4]), bins_wide = uint(sizes[5]);
  const uint bins = bins_high * bins_wide;
  const uint region = position.x / bins;
  const uint bin = position.x % bins;
  device const float* roi = rois + 5 * region;
  const Span rows = span_of(roi[2], roi[4], scale, bin / bins_wide, bins_high, height);
  const Span columns = span_of(roi[1], roi[3], scale, position.x % bins_wide, bins_wide, width);

  const bool known = roi[0] >= 0.0f && roi[0] < float(sizes[0]);
  device const T* plane = x + ((known ? long(roi[0]) : 0) * sizes[1] + position.y) * height * width;
  float largest = rows.first < rows.end && columns.first < columns.end ? -INFINITY : 0.0f;
  for (int row = rows.first; row < rows.end; ++row) {
    for (int column = columns.first; column < columns.end; ++column) {
      const float value = float(plane[uint(row) * width + uint(column)]);
      largest = value > largest || value != value ? value : largest;
    }
  }
  y[(region * sizes[1] + position.y) * bins + bin] = T(known ? largest : NAN);
}
