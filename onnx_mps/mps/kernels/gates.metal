// One time step of an LSTM or a GRU. All but rounded_lstm_step come after the matrix products.
// The grid is (hidden unit, batch row, direction); `sizes` holds the hidden size and the batch size.
// `kinds` numbers the activations as ACTIVATIONS in gates.py does; `reals` holds the clip, then alpha and beta of each.

#include "dynamic_range.h"

// Comparisons, unlike min and max, let a NaN through.
inline float bounded(float x, float low, float high) {
  return x < low ? low : (x > high ? high : x);
}

inline float activate(float x, int which, constant long* kinds, constant float* reals) {
  const float alpha = reals[1 + 2 * which];
  const float beta = reals[2 + 2 * which];
  switch (int(kinds[which])) {
    case 0: return 1.0f / (1.0f + exp(-x));
    case 1: return precise::tanh(x);
    case 2: return x < 0.0f ? 0.0f : x;
    case 3: return alpha * x + beta;
    case 4: return x < 0.0f ? alpha * x : x;
    case 5: return x < alpha ? 0.0f : x;
    case 6: return alpha * precise::tanh(beta * x);
    case 7: return bounded(alpha * x + beta, 0.0f, 1.0f);
    case 8: return x < 0.0f ? alpha * (exp(x) - 1.0f) : x;
    case 9: return x / (1.0f + fabs(x));
    default: return (x < 0.0f ? 0.0f : x) + log(1.0f + exp(-fabs(x)));
  }
}

inline float gate(float x, int which, constant long* kinds, constant float* reals) {
  return activate(bounded(x, -reals[0], reals[0]), which, kinds, reals);
}

struct LstmStates {
  float hidden;
  float cell;
};

// One unit's next states, from the sums of its four gates. Its peepholes lie `distance` apart; with 0 it has none.
inline LstmStates lstm_unit(
    thread float* sums, float cell, device const T* peepholes, uint distance, constant long* kinds,
    constant float* reals, bool input_forget) {
  if (distance != 0) {
    sums[0] += float(peepholes[0]) * cell;
    sums[2] += float(peepholes[2 * distance]) * cell;
  }
  const float input = gate(sums[0], 0, kinds, reals);
  const float forget = input_forget ? 1.0f - input : gate(sums[2], 0, kinds, reals);
  LstmStates next;
  next.cell = forget * cell + input * gate(sums[3], 1, kinds, reals);
  if (distance != 0) sums[1] += float(peepholes[distance]) * next.cell;
  next.hidden = gate(sums[1], 0, kinds, reals) * activate(next.cell, 2, kinds, reals);
  return next;
}

kernel void lstm_gates(
    device T* new_hidden [[buffer(0)]],
    device T* new_cell [[buffer(1)]],
    device const T* cell [[buffer(2)]],
    device const T* projected [[buffer(3)]],
    device const T* recurrent [[buffer(4)]],
    device const T* peepholes [[buffer(5)]],
    constant long* sizes [[buffer(6)]],
    constant long* kinds [[buffer(7)]],
    constant float* reals [[buffer(8)]],
    constant long& has_peepholes [[buffer(9)]],
    constant long& input_forget [[buffer(10)]],
    uint3 position [[thread_position_in_grid]]) {
  const uint width = uint(sizes[0]);
  const uint row = position.z * uint(sizes[1]) + position.y;
  const uint unit = row * width + position.x;
  float sums[4];
  for (uint k = 0; k < 4; ++k) {
    const uint at = (row * 4 + k) * width + position.x;
    sums[k] = float(projected[at]) + float(recurrent[at]);
  }
  const LstmStates next = lstm_unit(
      sums, float(cell[unit]), peepholes + position.z * 3 * width + position.x, has_peepholes != 0 ? width : 0u, kinds,
      reals, input_forget != 0);
  new_hidden[unit] = T(next.hidden);
  new_cell[unit] = T(next.cell);
}

// A whole step of an LSTM that rounds its state to 8 bits before the product. `weights` is [directions, hidden, gates].
// Each direction has whole threadgroups, with a thread per hidden unit of each row, and each of them finds the range.
kernel void rounded_lstm_step(
    device T* new_hidden [[buffer(0)]],
    device T* new_cell [[buffer(1)]],
    device const T* hidden [[buffer(2)]],
    device const T* cell [[buffer(3)]],
    device const T* projected [[buffer(4)]],
    device const T* weights [[buffer(5)]],
    device const T* peepholes [[buffer(6)]],
    constant long* sizes [[buffer(7)]],
    constant long* kinds [[buffer(8)]],
    constant float* reals [[buffer(9)]],
    constant long& has_peepholes [[buffer(10)]],
    constant long& input_forget [[buffer(11)]],
    uint index [[thread_position_in_grid]],
    uint place [[thread_position_in_threadgroup]]) {
  threadgroup float lows[GROUP];
  threadgroup float highs[GROUP];
  const uint width = uint(sizes[0]), count = width * uint(sizes[1]);
  const uint threads = (count + GROUP - 1) / GROUP * GROUP;
  const uint direction = index / threads, unit = index - direction * threads;
  device const T* state = hidden + direction * count;
  float low = 0.0f;
  float high = 0.0f;
  for (uint at = place; at < count; at += GROUP) {
    low = fmin(low, float(state[at]));
    high = fmax(high, float(state[at]));
  }
  join_ranges(lows, highs, low, high, place);
  const Steps steps = steps_between(lows[0], highs[0]);
  if (unit >= count) return;

  const uint row_start = unit / width * width, column = unit - row_start;
  device const T* matrix = weights + direction * width * 4 * width + column;
  float sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  for (uint j = 0; j < width; ++j) {
    const float rounded = (code_of(float(state[row_start + j]), steps) - steps.zero) * steps.scale;
    for (uint k = 0; k < 4; ++k) sums[k] += rounded * float(matrix[(j * 4 + k) * width]);
  }
  for (uint k = 0; k < 4; ++k) sums[k] += float(projected[(direction * count + row_start) * 4 + k * width + column]);
  const uint at = direction * count + unit;
  const LstmStates next = lstm_unit(
      sums, float(cell[at]), peepholes + direction * 3 * width + column, has_peepholes != 0 ? width : 0u, kinds, reals,
      input_forget != 0);
  new_hidden[at] = T(next.hidden);
  new_cell[at] = T(next.cell);
}

kernel void gru_reset(
    device T* reset_hidden [[buffer(0)]],
    device const T* hidden [[buffer(1)]],
    device const T* projected [[buffer(2)]],
    device const T* recurrent [[buffer(3)]],
    constant long* sizes [[buffer(4)]],
    constant long* kinds [[buffer(5)]],
    constant float* reals [[buffer(6)]],
    uint3 position [[thread_position_in_grid]]) {
  const uint width = uint(sizes[0]);
  const uint row = position.z * uint(sizes[1]) + position.y;
  const uint unit = row * width + position.x;
  const float sum =
      float(projected[(row * 3 + 1) * width + position.x]) + float(recurrent[(row * 2 + 1) * width + position.x]);
  reset_hidden[unit] = T(gate(sum, 0, kinds, reals) * float(hidden[unit]));
}

kernel void gru_gates(
    device T* new_hidden [[buffer(0)]],
    device const T* hidden [[buffer(1)]],
    device const T* projected [[buffer(2)]],
    device const T* recurrent [[buffer(3)]],
    device const T* term [[buffer(4)]],
    constant long* sizes [[buffer(5)]],
    constant long* kinds [[buffer(6)]],
    constant float* reals [[buffer(7)]],
    constant long& linear_before_reset [[buffer(8)]],
    uint3 position [[thread_position_in_grid]]) {
  const uint width = uint(sizes[0]);
  const uint row = position.z * uint(sizes[1]) + position.y;
  const uint unit = row * width + position.x;
  device const T* from_input = projected + row * 3 * width + position.x;
  device const T* from_state = recurrent + row * (linear_before_reset != 0 ? 3 : 2) * width + position.x;
  float sum = float(from_input[2 * width]);
  if (linear_before_reset != 0) {
    const float reset = gate(float(from_input[width]) + float(from_state[width]), 0, kinds, reals);
    sum += reset * (float(from_state[2 * width]) + float(term[position.z * width + position.x]));
  } else {
    sum += float(term[unit]);
  }
  const float update = gate(float(from_input[0]) + float(from_state[0]), 0, kinds, reals);
  new_hidden[unit] = T((1.0f - update) * gate(sum, 1, kinds, reals) + update * float(hidden[unit]));
}
