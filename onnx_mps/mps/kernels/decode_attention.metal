// One decoding step of grouped attention: norm and rotate the new query and key, attend to the cache, extend it.
//
// A threadgroup serves one head of one batch entry. Each thread scores one cached key at a time, and each SIMD group
// keeps a running softmax over its keys. Those are joined at the end, with the new key and the sink.
// Attention reads only the rows of the past, which nothing writes, so no threadgroup waits for another.

#include "common.h"

constant constexpr uint LANES = 32;
constant constexpr uint MOST_GROUPS = 16;
constant constexpr uint LARGEST_HEAD = 256;
constant constexpr uint PER_LANE = LARGEST_HEAD / LANES;

// Which arguments are there, as bits.
constant constexpr uint PACKED = 1;
constant constexpr uint POSITIONS = 2;
constant constexpr uint BIAS = 4;
constant constexpr uint SINKS = 8;
constant constexpr uint NORMS = 16;
constant constexpr uint IN_PLACE = 32;
constant constexpr uint WIDE_TABLES = 64;
constant constexpr uint INTERLEAVED = 128;

inline float from_table(device const void* table, long at, uint flags) {
  return (flags & WIDE_TABLES) != 0 ? ((device const float*)table)[at] : float(((device const T*)table)[at]);
}

// What RMSNorm multiplies a head by. All lanes of a SIMD group must call it.
inline float inverse_rms(device const T* head, uint size, float epsilon, uint lane) {
  float squares = 0.0f;
  for (uint d = lane; d < size; d += LANES) squares = fma(float(head[d]), float(head[d]), squares);
  return 1.0f / sqrt(simd_sum(squares) / float(size) + epsilon);
}

inline float normed(device const T* head, device const T* weight, float factor, uint d, uint flags) {
  return (flags & NORMS) != 0 ? float(head[d]) * factor * float(weight[d]) : float(head[d]);
}

inline float logit(float product, float scale, float cap) {
  return cap > 0.0f ? precise::tanh(product * scale / cap) * cap : product * scale;
}

// The weight of a logit beside the largest one, which may be minus infinity too.
inline float weight_of(float x, float peak) { return x == -INFINITY ? 0.0f : exp(x - peak); }

// The grid is (a threadgroup for each head; batch).
kernel void decode_attention(
    device T* out [[buffer(0)]],
    device T* keys [[buffer(1)]],
    device T* values [[buffer(2)]],
    device const T* query [[buffer(3)]],
    device const T* key [[buffer(4)]],
    device const T* value [[buffer(5)]],
    device const T* past_keys [[buffer(6)]],
    device const T* past_values [[buffer(7)]],
    device const int* lengths [[buffer(8)]],
    device const void* cosines [[buffer(9)]],
    device const void* sines [[buffer(10)]],
    device const void* positions [[buffer(11)]],
    device const T* bias [[buffer(12)]],
    device const T* sinks [[buffer(13)]],
    device const T* query_norm [[buffer(14)]],
    device const T* key_norm [[buffer(15)]],
    constant long* sizes [[buffer(16)]],
    constant float* factors [[buffer(17)]],
    uint2 group [[threadgroup_position_in_grid]],
    uint2 place [[thread_position_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float new_query[LARGEST_HEAD];
  threadgroup float new_key[LARGEST_HEAD];
  threadgroup float weights[MOST_GROUPS * LANES];
  threadgroup float peaks[MOST_GROUPS];
  threadgroup float totals[MOST_GROUPS];
  threadgroup float partial[MOST_GROUPS * LARGEST_HEAD];

  const uint flags = uint(sizes[0]), heads = uint(sizes[1]), kv_heads = uint(sizes[2]), size = uint(sizes[3]);
  const uint total = uint(sizes[4]), past_capacity = uint(sizes[5]), capacity = uint(sizes[6]);
  const uint window = uint(sizes[7]), pairs = uint(sizes[8]), groups = uint(sizes[10]);
  const float scale = factors[0], cap = factors[1];
  const uint head = group.x, entry = group.y, me = place.x, threads = groups * LANES;
  const uint sharing = heads / kv_heads, kv_head = head / sharing;
  const uint last = uint(clamp(lengths[entry], 0, int(total) - 1));

  const bool packed = (flags & PACKED) != 0, in_place = (flags & IN_PLACE) != 0;
  device const T* q = query + (entry * (packed ? heads + 2 * kv_heads : heads) + head) * size;
  device const T* k = packed ? q + (heads - head + kv_head) * size : key + (entry * kv_heads + kv_head) * size;
  device const T* v = packed ? k + kv_heads * size : value + (entry * kv_heads + kv_head) * size;
  const uint past_base = (entry * kv_heads + kv_head) * past_capacity * size;
  device const T* old_keys = (in_place ? (device const T*)keys : past_keys) + past_base;
  device const T* old_values = (in_place ? (device const T*)values : past_values) + past_base;
  device const T* penalties = bias + ((flags & BIAS) != 0 ? entry * sizes[11] + head * sizes[12] : 0);

  // The new query and key. A position outside the tables gives NaN, since a shader cannot raise.
  float query_factor = 1.0f, key_factor = 1.0f;
  if ((flags & NORMS) != 0) {
    query_factor = inverse_rms(q, size, factors[2], lane);
    key_factor = inverse_rms(k, size, factors[3], lane);
  }
  const long position = (flags & POSITIONS) != 0 ? ((device const long*)positions)[entry] : long(last);
  for (uint d = me; d < size; d += threads) {
    float x = normed(q, query_norm, query_factor, d, flags), y = normed(k, key_norm, key_factor, d, flags);
    if (d < 2 * pairs) {
      const bool interleaved = (flags & INTERLEAVED) != 0;
      const bool second = interleaved ? (d & 1u) != 0 : d >= pairs;
      const uint other = interleaved ? d ^ 1u : second ? d - pairs : d + pairs;
      const long at = position * long(pairs) + long(interleaved ? d >> 1 : min(d, other));
      const bool known = position >= 0 && position < sizes[9];
      const float cosine = known ? from_table(cosines, at, flags) : NAN;
      const float sine = known ? from_table(sines, at, flags) * (second ? 1.0f : -1.0f) : NAN;
      x = x * cosine + normed(q, query_norm, query_factor, other, flags) * sine;
      y = y * cosine + normed(k, key_norm, key_factor, other, flags) * sine;
    }
    new_query[d] = x;
    new_key[d] = float(T(y));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // The next cache, shared out among the heads that read it. In place, the past's rows are there already.
  const uint start = in_place ? last : 0u, end = in_place ? total : capacity;
  const uint base = (entry * kv_heads + kv_head) * capacity * size, turn = head - kv_head * sharing;
  for (uint at = start * size + turn * threads + me; at < end * size; at += sharing * threads) {
    const uint d = at - last * size;
    const bool is_old = at < last * size;
    keys[base + at] = is_old ? old_keys[at] : T(d < size ? new_key[d] : 0.0f);
    values[base + at] = is_old ? old_values[at] : d < size ? v[d] : T(0.0f);
  }

  const uint first = window != 0 && last >= window ? last + 1 - window : 0u;
  const uint first_thread = me - lane;
  float peak = -INFINITY, sum = 0.0f, mixed[PER_LANE];
  for (uint i = 0; i < PER_LANE; ++i) mixed[i] = 0.0f;
  for (uint tile = first; tile < last; tile += threads) {
    float score = -INFINITY;
    if (tile + me < last) {
      device const vec<T, 4>* row = (device const vec<T, 4>*)(old_keys + (tile + me) * size);
      float product = 0.0f;
      for (uint d = 0; d < size; d += 4) {
        float four[4];
        widen(four, row[d >> 2]);
        for (uint i = 0; i < 4; ++i) product = fma(four[i], new_query[d + i], product);
      }
      score = logit(product, scale, cap) + ((flags & BIAS) != 0 ? float(penalties[tile + me]) : 0.0f);
    }
    const float next_peak = max(peak, simd_max(score)), fading = weight_of(peak, next_peak);
    const float weight = weight_of(score, next_peak);
    peak = next_peak;
    sum = sum * fading + simd_sum(weight);
    weights[me] = weight;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Now the lanes go along the head, so that they read adjacent values.
    const uint from = tile + first_thread, count = from < last ? min(last - from, uint(LANES)) : 0u;
    for (uint i = 0; i < PER_LANE; ++i) {
      const uint d = i * LANES + lane;
      float added = 0.0f;
      if (d < size) {
        for (uint j = 0; j < count; ++j) {
          added = fma(weights[first_thread + j], float(old_values[(from + j) * size + d]), added);
        }
      }
      mixed[i] = fma(mixed[i], fading, added);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  const uint mine = me / LANES;
  for (uint i = 0; i < PER_LANE; ++i) partial[mine * LARGEST_HEAD + i * LANES + lane] = mixed[i];
  if (lane == 0) {
    peaks[mine] = peak;
    totals[mine] = sum;
  }
  float own = 0.0f;
  for (uint d = lane; d < size; d += LANES) own = fma(new_query[d], new_key[d], own);
  own = logit(simd_sum(own), scale, cap) + ((flags & BIAS) != 0 ? float(penalties[last]) : 0.0f);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const float sink = (flags & SINKS) != 0 ? float(sinks[head]) : -INFINITY;
  peak = max(own, sink);
  for (uint g = 0; g < groups; ++g) peak = max(peak, peaks[g]);
  for (uint d = me; d < size; d += threads) {
    float above = weight_of(own, peak) * float(v[d]), below = weight_of(own, peak) + weight_of(sink, peak);
    for (uint g = 0; g < groups; ++g) {
      above = fma(weight_of(peaks[g], peak), partial[g * LARGEST_HEAD + d], above);
      below = fma(weight_of(peaks[g], peak), totals[g], below);
    }
    out[(entry * heads + head) * size + d] = T(below == 0.0f ? 0.0f : above / below);
  }
}
