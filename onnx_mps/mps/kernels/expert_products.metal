// The product of each route's row with the packed weights of the expert that it goes to.

#include "matmul_nbits.metal"

// The experts are one matrix, of which a route reads `features` rows. The grid is that of `matmul_nbits`, over routes.
kernel void expert_products(
    device T* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const void* codes [[buffer(2)]],
    device const void* scales [[buffer(3)]],
    device const void* zeros [[buffer(4)]],
    device const long* experts [[buffer(5)]],
    constant long* sizes [[buffer(6)]],
    uint2 position [[thread_position_in_grid]],
    uint lane [[thread_index_in_simdgroup]]) {
  const uint features = uint(sizes[0]), routes_per_row = uint(sizes[7]);
  const uint expert_start = uint(experts[position.y]) * features;
  Matrix m;
  m.features = expert_start + features;
  m.chunks = m.stored_chunks = uint(sizes[1]);
  m.blocks = uint(sizes[2]);
  m.chunks_per_block_log2 = uint(sizes[3]);
  m.zero_kind = uint(sizes[4]);
  m.has_wide_scales = sizes[5] != 0;
  const uint first_feature = position.x / LANES * FEATURES;
  device const vec<T, 4>* row = (device const vec<T, 4>*)(x + position.y / routes_per_row * m.chunks * CHUNK);

  float sums[FEATURES];
  accumulate_any(sums, sizes[6], row, codes, scales, zeros, expert_start + first_feature, lane, m);
  for (uint f = 0; f < FEATURES; ++f) {
    const float sum = simd_sum(sums[f]);
    if (lane == 0 && first_feature + f < features) out[position.y * features + first_feature + f] = T(sum);
  }
}
