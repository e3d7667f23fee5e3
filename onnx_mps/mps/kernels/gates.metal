// One time step of an LSTM or a GRU, after its matrix products.
// The grid is (hidden unit, batch row, direction); `sizes` holds the hidden size and the batch size.
// `kinds` numbers the activations as ACTIVATIONS in gates.py does; `reals` holds the clip, then alpha and beta of each.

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
  const uint peephole = position.z * 3 * width + position.x;
  const float old_cell = float(cell[unit]);
  if (has_peepholes != 0) {
    sums[0] += float(peepholes[peephole]) * old_cell;
    sums[2] += float(peepholes[peephole + 2 * width]) * old_cell;
  }
  const float input = gate(sums[0], 0, kinds, reals);
  const float forget = input_forget != 0 ? 1.0f - input : gate(sums[2], 0, kinds, reals);
  const float next = forget * old_cell + input * gate(sums[3], 1, kinds, reals);
  if (has_peepholes != 0) {
    sums[1] += float(peepholes[peephole + width]) * next;
  }
  new_cell[unit] = T(next);
  new_hidden[unit] = T(gate(sums[1], 0, kinds, reals) * activate(next, 2, kinds, reals));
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
