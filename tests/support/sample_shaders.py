"""Shaders that use every feature of Metal that the stand-in compiler knows."""

SOURCE = """
#include <metal_stdlib>
using namespace metal;

constant constexpr int offsets[2] = {10, 20};

template <typename T>
kernel void scale(device T* out, constant T* in, constant float& by, uint i [[thread_position_in_grid]]) {
  out[i] = T(float(in[i]) * by);
}
#define SCALE(T) template [[host_name("scale_" #T)]] kernel void scale<T>(device T*, constant T*, constant float&, uint)
SCALE(float);
SCALE(half);
template [[host_name("scale_bfloat")]] [[kernel]] decltype(scale<bfloat>) scale<bfloat>;

kernel void positions(device int* out, uint2 at [[thread_position_in_grid]], uint2 grid [[threads_per_grid]],
                      ushort2 local [[thread_position_in_threadgroup]], uint2 size [[threads_per_threadgroup]],
                      uint2 group [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  device int* row = out + 7 * (at.y * grid.x + at.x);
  row[0] = local.x, row[1] = local.y, row[2] = size.x, row[3] = size.y, row[4] = group.x, row[5] = group.y;
  row[6] = index;
}

kernel void reverse(device float* data, constant bool& synchronise, uint i [[thread_position_in_grid]],
                    uint local [[thread_position_in_threadgroup]], uint size [[threads_per_threadgroup]]) {
  threadgroup float tile[64], unused;
  tile[local] = data[i];
  if (synchronise) threadgroup_barrier(mem_flags::mem_threadgroup);
  data[i] = tile[size - 1 - local];
}

kernel void lanes(device float* out [[buffer(1)]], device const float* in [[buffer(0)]],
                  uint i [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) {
  float x = in[i], branch = 0;
  if (lane < 4) branch = simd_sum(x);
  out[5 * i] = simd_sum(x);
  out[5 * i + 1] = simd_max(x);
  out[5 * i + 2] = simd_prefix_inclusive_sum(x);
  out[5 * i + 3] = simd_shuffle_down(x, 1);
  out[5 * i + 4] = branch;
}

kernel void histogram(device atomic_int* bins, device atomic<float>* total, constant long* values,
                      uint i [[thread_position_in_grid]]) {
  atomic_fetch_add_explicit(bins + values[i], 1, memory_order_relaxed);
  atomic_fetch_add_explicit(total, float(values[i]), memory_order_relaxed);
}

kernel void vectors(device float4* out, constant half4* in) {
  float4 v = float4(in[0] * 0.5h);
  out[0] = clamp(v * 4 - 1, 2.0f, 6.0f);
  out[1] = float4(v.wz, dot(v.xy, v.zw), offsets[1]);
  v.yx = v.zw;
  out[2] = select(v, -v, v > 1.75f);
  out[3] = float4(as_type<uchar4>(0x04030201u));
}
"""
