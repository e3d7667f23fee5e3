// A chain on its own. A thread takes several elements of a row, so that it seldom has to find the row.
#include "chain.h"

kernel void strided_pointwise(
    device Result* result [[buffer(0)]],
    constant long* layout [[buffer(1)]],
    constant float* numbers [[buffer(2)]],
$buffers
    uint position [[thread_position_in_grid]]) {
  const uint length = ROW_LENGTH, lanes = (length + BATCH - 1) / BATCH;
  const uint row = position / lanes, lane = position - row * lanes;
  uint starts[OPERANDS + 1];
  find_row(layout, row, starts);

  Elements loaded[BATCH];
  float values[BATCH];
#pragma unroll
  for (uint i = 0; i < BATCH; ++i) loaded[i] = ELEMENTS_AT(column_or_first(lane, i, lanes, length));
#pragma unroll
  for (uint i = 0; i < BATCH; ++i) values[i] = chain(numbers, loaded[i]);
#pragma unroll
  for (uint i = 0; i < BATCH; ++i) {
    if (lane + i * lanes < length) result[row * length + lane + i * lanes] = Result(values[i]);
  }
}
