// out[row, feature] = sum over k of x[row, k] * (code[feature, k] - zero) * scale, from the packed codes.
//
// A SIMD group computes FEATURES results of one row. Its lanes take turns along k, a chunk each, so that they read
// adjacent codes and every value of x that is loaded serves several features. A chunk lies within one block.

#include "common.h"

constant constexpr uint LANES = 32;
constant constexpr uint FEATURES = 4;
constant constexpr uint CHUNK = 16;

constant constexpr uint PACKED_ZEROS = 1;
constant constexpr uint FLOAT_ZEROS = 2;

struct Matrix {
  uint features;
  uint chunks;  // that a row of x fills
  uint stored_chunks;  // that a row of codes takes, with any padding
  uint blocks;
  uint chunks_per_block_log2;
  uint zero_kind;
  bool has_wide_scales;
};

// The codes of one chunk, aligned so that one load fetches them.
template <uint BITS>
struct alignas(BITS * 2) Chunk {
  uint words[BITS / 2];
};

template <uint BITS>
inline void load_zeros(
    thread float* zero, device const void* zeros, thread const uint* features, uint block, Matrix m) {
  if (m.zero_kind == FLOAT_ZEROS) {
    for (uint f = 0; f < FEATURES; ++f) zero[f] = float(((device const T*)zeros)[features[f] * m.blocks + block]);
  } else if (m.zero_kind == PACKED_ZEROS) {
    const uint bit = block * BITS;
    const uint bytes_per_feature = (m.blocks * BITS + 7u) >> 3;
    for (uint f = 0; f < FEATURES; ++f) {
      const uint stored = ((device const uchar*)zeros)[features[f] * bytes_per_feature + (bit >> 3)];
      zero[f] = float((stored >> (bit & 7u)) & ((1u << BITS) - 1u));
    }
  } else {
    for (uint f = 0; f < FEATURES; ++f) zero[f] = float(1u << (BITS - 1));
  }
}

template <uint BITS>
inline void accumulate(
    thread float* sums,
    device const vec<T, 4>* x,
    device const void* codes,
    device const void* scales,
    device const void* zeros,
    uint first_feature,
    uint lane,
    Matrix m) {
  const uint mask = (1u << BITS) - 1u;
  uint features[FEATURES];
  for (uint f = 0; f < FEATURES; ++f) features[f] = min(first_feature + f, m.features - 1u);

  for (uint chunk = lane; chunk < m.chunks; chunk += LANES) {
    // All loads are issued before the first is used or a branch is taken, so that their latencies overlap.
    const uint block = chunk >> m.chunks_per_block_log2;
    uint words[FEATURES][BITS / 2];
    float scale[FEATURES];
    for (uint f = 0; f < FEATURES; ++f) {
      const uint first_block = features[f] * m.blocks;
      const uint at = features[f] * m.stored_chunks + chunk;
      for (uint w = 0; w < BITS / 2; ++w) words[f][w] = ((device const Chunk<BITS>*)codes)[at].words[w];
      scale[f] = scale_at(scales, first_block + block, m.has_wide_scales);
    }
    vec<T, 4> quads[CHUNK / 4];
    for (uint q = 0; q < CHUNK / 4; ++q) quads[q] = x[chunk * (CHUNK / 4) + q];
    float zero[FEATURES];
    load_zeros<BITS>(zero, zeros, features, block, m);

    float values[CHUNK];
    for (uint q = 0; q < CHUNK / 4; ++q) widen(values + 4 * q, quads[q]);
    // A code is masked where it lies in its half word. Dividing x once by that place's value saves a shift per code.
    float total = 0.0f;
    for (uint j = 0; j < CHUNK; ++j) {
      total += values[j];
      values[j] *= 1.0f / float(1u << ((j * BITS) & 15u));
    }

    for (uint f = 0; f < FEATURES; ++f) {
      float product = -zero[f] * total;
      for (uint j = 0; j < CHUNK; ++j) {
        const uint bit = j * BITS;
        const uint half_word = words[f][bit >> 5] >> (bit & 16u);
        product = fma(values[j], float(half_word & (mask << (bit & 15u))), product);
      }
      sums[f] = fma(product, scale[f], sums[f]);
    }
  }
}

// The weights may be those of up to three layers, whose results lie side by side.
// Or they are those of experts, one below the other: a row of the grid is then a route from a row of x to an expert.
// The grid is (LANES for every FEATURES features of each layer, rounded up to whole threadgroups; rows).
kernel void matmul_nbits(
    device T* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const T* bias [[buffer(2)]],
    constant long* sizes [[buffer(3)]],
    device const void* codes0 [[buffer(4)]],
    device const void* scales0 [[buffer(5)]],
    device const void* zeros0 [[buffer(6)]],
    device const void* codes1 [[buffer(7)]],
    device const void* scales1 [[buffer(8)]],
    device const void* zeros1 [[buffer(9)]],
    device const void* codes2 [[buffer(10)]],
    device const void* scales2 [[buffer(11)]],
    device const void* zeros2 [[buffer(12)]],
    device const void* experts [[buffer(13)]],
    uint2 position [[thread_position_in_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
  uint layer = 0, first_feature = position.x / LANES * FEATURES, before = 0;
  for (; layer < 2 && first_feature >= uint(sizes[layer]); ++layer) {
    first_feature -= (uint(sizes[layer]) + FEATURES - 1) / FEATURES * FEATURES;
    before += uint(sizes[layer]);
  }
  const uint features = uint(sizes[layer]);
  if (first_feature >= features) return;
  const bool is_routed = sizes[10] != 0;
  const uint x_row = is_routed ? position.y / uint(sizes[10]) : position.y;
  const uint expert_start = is_routed ? uint(((device const long*)experts)[position.y]) * features : 0u;
  Matrix m;
  m.features = expert_start + features;
  m.chunks = uint(sizes[3]);
  m.blocks = uint(sizes[4]);
  m.chunks_per_block_log2 = uint(sizes[5]);
  m.stored_chunks = is_routed ? m.chunks : m.blocks << m.chunks_per_block_log2;
  m.zero_kind = uint(sizes[6]);
  m.has_wide_scales = sizes[7] != 0;
  const long bits = sizes[8];
  const bool has_bias = sizes[9] != 0;
  device const void* codes = layer == 0 ? codes0 : layer == 1 ? codes1 : codes2;
  device const void* scales = layer == 0 ? scales0 : layer == 1 ? scales1 : scales2;
  device const void* zeros = layer == 0 ? zeros0 : layer == 1 ? zeros1 : zeros2;
  device const vec<T, 4>* row = (device const vec<T, 4>*)(x + x_row * m.chunks * CHUNK);

  float sums[FEATURES];
  for (uint f = 0; f < FEATURES; ++f) sums[f] = 0.0f;
  if (bits == 4) {
    accumulate<4>(sums, row, codes, scales, zeros, expert_start + first_feature, lane, m);
  } else if (bits == 8) {
    accumulate<8>(sums, row, codes, scales, zeros, expert_start + first_feature, lane, m);
  } else {
    accumulate<2>(sums, row, codes, scales, zeros, expert_start + first_feature, lane, m);
  }

  for (uint f = 0; f < FEATURES; ++f) {
    const float sum = simd_sum(sums[f]);
    const uint feature = before + first_feature + f;
    if (lane == 0 && first_feature + f < features) {
      out[position.y * uint(sizes[0] + sizes[1] + sizes[2]) + feature] = T(has_bias ? sum + float(bias[feature]) : sum);
    }
  }
}
