// A chain on its own. A thread takes several elements of a row, so that it seldom has to find the row.
#include "chain.h"

#define PER_THREAD 4

kernel void strided_pointwise(
    device Result* result [[buffer(0)]],
    constant long* layout [[buffer(1)]],
    constant float* numbers [[buffer(2)]],
$buffers
    uint position [[thread_position_in_grid]]) {
  const uint length = ROW_LENGTH, lanes = (length + PER_THREAD - 1) / PER_THREAD;
  const uint row = position / lanes, lane = position - row * lanes;
  uint starts[OPERANDS + 1];
  find_row(layout, row, starts);

  // Neighbouring threads read neighbouring elements, and all loads come before the first store.
  float values[PER_THREAD];
  for (uint i = 0; i < PER_THREAD; ++i) values[i] = CHAIN_AT(min(lane + i * lanes, length - 1));
  for (uint i = 0; i < PER_THREAD; ++i) {
    if (lane + i * lanes < length) result[row * length + lane + i * lanes] = Result(values[i]);
  }
}
