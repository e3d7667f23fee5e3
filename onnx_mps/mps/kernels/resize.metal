// Resamples the middle axes of [outer, height, width, inner]. `whole` and `real` hold the fields of resize.py's Axis,
// for the rows and then for the columns. A thread serves one output position in PLANES planes, which share its taps.

constant constexpr uint PLANES = 4;

struct Position {
  long lower;
  float fraction;
  bool outside;
};

inline long clamped(long index, long length) {
  return index < 0 ? 0 : (index >= length ? length - 1 : index);
}

// With a radius of 0, `lower` is the nearest element.
inline Position locate(uint output, long length, constant long* whole, constant float* real) {
  const long numerator = long(output) * whole[1] + whole[2];
  const long denominator = whole[3];
  // GPUs divide 32-bit integers much faster.
  const bool narrow = ((numerator | denominator) >> 31) == 0;
  long lower = narrow ? long(uint(numerator) / uint(denominator)) : numerator / denominator;
  long remainder = numerator - lower * denominator;
  if (remainder < 0) {
    lower -= 1;
    remainder += denominator;
  }
  Position found;
  found.outside = lower < 0 || lower + (remainder > 0 ? 1 : 0) >= length;
  found.fraction = float(remainder) / float(denominator);
  found.lower = lower;
  if (real[1] != 0.0f) {
    const float position = (float(output) + real[2]) / real[1] + real[3];
    found.lower = long(floor(position)) + (position - floor(position) > real[4] ? 1 : 0);
  } else if (whole[4] == 0 && 2 * remainder > whole[5]) {
    found.lower += 1;
  }
  return found;
}

inline float tap_weight(float away, bool cubic, float a) {
  const float x = fabs(away);
  if (!cubic) {
    return max(1.0f - x, 0.0f);
  }
  if (x <= 1.0f) {
    return ((a + 2.0f) * x - (a + 3.0f)) * x * x + 1.0f;
  }
  return x < 2.0f ? a * (x - 1.0f) * (x - 2.0f) * (x - 2.0f) : 0.0f;
}

kernel void resize(
    device T* y [[buffer(0)]],
    device const T* x [[buffer(1)]],
    constant long* shape [[buffer(2)]],
    constant long* whole [[buffer(3)]],
    constant float* real [[buffer(4)]],
    constant long& cubic [[buffer(5)]],
    constant long& exclude_outside [[buffer(6)]],
    constant long& extrapolate [[buffer(7)]],
    constant float& cubic_a [[buffer(8)]],
    constant float& fill [[buffer(9)]],
    uint2 position [[thread_position_in_grid]]) {
  const long height = shape[1];
  const long width = shape[2];
  const uint inner = uint(shape[3]);
  const uint row_size = uint(whole[6]) * inner;
  const uint in_row = position.x % row_size;
  const Position row = locate(position.x / row_size, height, whole, real);
  const Position column = locate(in_row / inner, width, whole + 6, real + 5);

  const long first_plane = long(position.y) * PLANES;
  const uint planes = shape[0] - first_plane < long(PLANES) ? uint(shape[0] - first_plane) : PLANES;
  const long plane_size = height * width * inner;
  device const T* source = x + first_plane * plane_size + position.x % inner;

  const int row_radius = int(whole[4]);
  const int column_radius = int(whole[10]);
  float sums[PLANES] = {0.0f, 0.0f, 0.0f, 0.0f};
  float total = 0.0f;
  for (int i = min(1 - row_radius, 0); i <= row_radius; ++i) {
    const long at_row = clamped(row.lower + i, height);
    if (exclude_outside != 0 && row_radius > 1 && at_row != row.lower + i) {
      continue;
    }
    const float row_weight =
        row_radius == 0 ? 1.0f : tap_weight((float(i) - row.fraction) * real[0], cubic != 0, cubic_a);
    for (int j = min(1 - column_radius, 0); j <= column_radius; ++j) {
      const long at_column = clamped(column.lower + j, width);
      if (exclude_outside != 0 && column_radius > 1 && at_column != column.lower + j) {
        continue;
      }
      const float weight = column_radius == 0
          ? row_weight
          : row_weight * tap_weight((float(j) - column.fraction) * real[5], cubic != 0, cubic_a);
      device const T* tap = source + (at_row * width + at_column) * inner;
      total += weight;
      for (uint p = 0; p < PLANES; ++p) {
        if (p < planes) {
          sums[p] += weight * float(tap[p * plane_size]);
        }
      }
    }
  }

  const bool filled = extrapolate != 0 && (row.outside || column.outside);
  const float norm = total == 0.0f ? 1.0f : 1.0f / total;
  const long result_size = whole[0] * row_size;
  for (uint p = 0; p < PLANES; ++p) {
    if (p < planes) {
      y[(first_plane + p) * result_size + position.x] = T(filled ? fill : sums[p] * norm);
    }
  }
}
