// What all three templates share. The generator fills in the names that start with a dollar sign.
#include "formulas.h"

typedef $result Result;

// The result is a table of rows. `layout` holds their length, the number of outer axes, and each operand's stride
// along a row. Then, for each outer axis, come the rows that one step along it spans and a factor for each operand.
#define OPERANDS $count
#define ROW_LENGTH uint(layout[0])

// Where each operand's part of a row starts. The factors are such that no remainder is needed (see layout.py).
inline void find_row(constant long* layout, uint row, thread uint* starts) {
  for (int operand = 0; operand < OPERANDS; ++operand) starts[operand] = 0;
  for (int axis = 0; axis < int(layout[1]); ++axis) {
    constant long* entry = layout + 2 + OPERANDS + axis * (1 + OPERANDS);
    const uint steps = row / uint(entry[0]);
    for (int operand = 0; operand < OPERANDS; ++operand) starts[operand] += steps * uint(entry[1 + operand]);
  }
}

// One element of each operand. A thread loads several of these before it computes any, since it would otherwise wait
// for memory once for each.
struct Elements {
$fields
};
#define BATCH 4
#define PLACE(operand, column) (starts[operand] + (column) * uint(layout[2 + operand]))
#define ELEMENTS_AT(column) Elements{$loads}

// A thread's columns lie `lanes` apart, so that neighbouring threads read neighbouring elements. Past the row's end it
// loads its first column again.
inline uint column_or_first(uint first, uint i, uint lanes, uint length) {
  return first + i * lanes < length ? first + i * lanes : first;
}

inline float chain(constant float* numbers, Elements elements) {
$statements
}
