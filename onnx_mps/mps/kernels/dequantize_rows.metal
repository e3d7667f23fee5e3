#include "integers.h"

constant constexpr long PACKED_ZEROS = 1;
constant constexpr long FLOAT_ZEROS = 2;
constant constexpr long HALF = 1;
constant constexpr long BFLOAT = 2;

// Rows of a matrix that is quantised in blocks along each row. One thread per run of a row.
kernel void dequantize_rows(
    device void* out [[buffer(0)]],
    device const void* codes [[buffer(1)]],
    device const T* scales [[buffer(2)]],
    device const void* zeros [[buffer(3)]],
    device const void* chosen_rows [[buffer(4)]],
    device const void* block_of_column [[buffer(5)]],
    constant long* sizes [[buffer(6)]],
    uint run_index [[thread_position_in_grid]]) {
  const long rows = sizes[0];
  const uint columns = uint(sizes[1]);
  const uint runs_per_row = uint(sizes[2]);
  const uint blocks = uint(sizes[3]);
  const uint block_log2 = uint(sizes[4]);
  const uint codes_per_row = uint(sizes[5]);
  const uint zeros_per_row = uint(sizes[6]);
  const bool has_chosen_rows = sizes[7] != 0;
  const bool has_block_of_column = sizes[8] != 0;
  const long zero_kind = sizes[9];
  const float default_zero = float(int(sizes[10]));
  const long out_type = sizes[11];
  const IntegerType type = integer_type(sizes + 12);

  const uint out_row = run_index / runs_per_row;
  const uint column = (run_index - out_row * runs_per_row) * RUN;
  const uint count = min(columns - column, uint(RUN));
  long row = has_chosen_rows ? ((device const long*)chosen_rows)[out_row] : long(out_row);
  if (row < 0) row += rows;

  float value[RUN];
  for (uint j = 0; j < RUN; ++j) value[j] = 0.0f;
  if (row >= 0 && row < rows) {
    int code[RUN];
    load_integers(code, codes, uint(row) * codes_per_row + column, count, type);
    float scale = 0.0f;
    float zero = default_zero;
    for (uint j = 0; j < RUN; ++j) {
      // A run never crosses the edge of a regular block.
      if (j == 0 || (has_block_of_column && j < count)) {
        uint block = column >> block_log2;
        if (has_block_of_column) block = min(((device const uint*)block_of_column)[column + j], blocks - 1u);
        scale = float(scales[uint(row) * blocks + block]);
        if (zero_kind == FLOAT_ZEROS) {
          zero = float(((device const T*)zeros)[uint(row) * blocks + block]);
        } else if (zero_kind == PACKED_ZEROS) {
          zero = float(integer_at(zeros, uint(row) * zeros_per_row + block, type));
        }
      }
      value[j] = (float(code[j]) - zero) * scale;
    }
  }
  const uint first = out_row * columns + column;
  if (out_type == HALF) {
    store_run((device half*)out, first, count, value);
  } else if (out_type == BFLOAT) {
    store_run((device bfloat*)out, first, count, value);
  } else {
    store_run((device float*)out, first, count, value);
  }
}
