// A chain, then LayerNorm or RMSNorm over the last axis. A threadgroup takes a row, and holds it in registers.
#include "chain.h"

#define PER_THREAD 16

// The sum over the threadgroup, whose size is a multiple of 32. Each call needs its own `sums`.
inline float group_sum(float value, threadgroup float* sums, uint lane, uint lanes) {
  value = simd_sum(value);
  if (lanes == 32) return value;
  if (lane % 32 == 0) sums[lane / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (uint i = 0; i < lanes / 32; ++i) total += sums[i];
  return total;
}

// `settings` are the size of a threadgroup, and whether to subtract the mean, add the bias and keep the chain's result.
kernel void strided_norm(
    device Result* normalized [[buffer(0)]],
    device Result* result [[buffer(1)]],
    device const Result* weight [[buffer(2)]],
    device const Result* bias [[buffer(3)]],
    constant long* settings [[buffer(4)]],
    constant float& epsilon [[buffer(5)]],
    constant long* layout [[buffer(6)]],
    constant float* numbers [[buffer(7)]],
$buffers
    uint row [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float sums[16];
  const uint length = ROW_LENGTH, lanes = uint(settings[0]);
  const bool centers = settings[1] != 0, has_bias = settings[2] != 0, keeps_result = settings[3] != 0;
  uint starts[OPERANDS + 1];
  find_row(layout, row, starts);

  // A short row has fewer elements than the threadgroup has threads.
  const uint first = min(lane, length - 1);
  float values[PER_THREAD], sum = 0.0f;
#pragma unroll
  for (uint batch = 0; batch < PER_THREAD; batch += BATCH) {
    if (batch * lanes >= length) break;
    Elements loaded[BATCH];
#pragma unroll
    for (uint i = 0; i < BATCH; ++i) loaded[i] = ELEMENTS_AT(column_or_first(first, batch + i, lanes, length));
#pragma unroll
    for (uint i = 0; i < BATCH; ++i) {
      const float value = float(Result(chain(numbers, loaded[i])));
      values[batch + i] = lane + (batch + i) * lanes < length ? value : 0.0f;
      sum += values[batch + i];
    }
  }
  const float mean = centers ? group_sum(sum, sums, lane, lanes) / float(length) : 0.0f;

  float squares = 0.0f;
#pragma unroll
  for (uint i = 0; i < PER_THREAD; ++i) {
    if (lane + i * lanes >= length) break;
    squares += (values[i] - mean) * (values[i] - mean);
  }
  const float scale = 1.0f / sqrt(group_sum(squares, sums + 8, lane, lanes) / float(length) + epsilon);

#pragma unroll
  for (uint i = 0; i < PER_THREAD; ++i) {
    const uint column = lane + i * lanes;
    if (column >= length) break;
    const float scaled = (values[i] - mean) * scale * float(weight[column]);
    normalized[row * length + column] = Result(has_bias ? scaled + float(bias[column]) : scaled);
    if (keeps_result) result[row * length + column] = Result(values[i]);
  }
}
