// The functions that operators' expressions use and Metal lacks. All of them pass a NaN on, as torch's do.

inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return a < b || a != a ? a : b; }
inline float unit_clamp(float x) { return smaller(larger(x, 0.0f), 1.0f); }
inline float to_half(float x) { return float(half(x)); }
inline float to_bfloat(float x) { return float(bfloat(x)); }
inline long to_int(long x) { return long(int(x)); }
inline float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }

// The fast tanh overflows into NaN. Beyond 15 the result is 1 in float32 anyway.
inline float bounded_tanh(float x) { return precise::tanh(smaller(larger(x, -15.0f), 15.0f)); }

// Near zero the subtraction would cancel, so the Taylor series takes over.
inline float exp_minus_one(float x) {
  const float series = x + x * x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x / 720))));
  return fabs(x) < 0.25f ? series : exp(x) - 1.0f;
}

// log(1 + u) for u = exp(x). The last factor undoes the rounding of the sum.
inline float softplus(float x) {
  const float u = exp(x), sum = 1.0f + u;
  return x > 20.0f ? x : u < 1e-4f ? u - 0.5f * u * u : log(sum) * (u / (sum - 1.0f));
}

// 1 - erf(|x|), within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
inline float error_tail(float x) {
  const float t = 1.0f / (1.0f + 0.3275911f * fabs(x));
  const float sum = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  return t * sum * exp(-x * x);
}

inline float error_function(float x) {
  const float s = x * x;
  const float series = 1.128379167f * x * (1.0f + s * (-1.0f / 3 + s * (1.0f / 10 + s * (-1.0f / 42 + s / 216))));
  return fabs(x) < 0.3f ? series : copysign(1.0f - error_tail(x), x);
}

inline float gelu(float x) {
  const float tail = 0.5f * error_tail(0.707106781f * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh(z)) / 2 is logistic(2 z), which does not cancel for negative z.
inline float tanh_gelu(float x) { return x * logistic(1.595769122f * (x + 0.044715f * x * x * x)); }

// Metal's pow is trusted with a positive base only.
inline float power(float x, float y) {
  if (y == 1.0f) return x;
  if (y == 2.0f) return x * x;
  if (y == 3.0f) return x * x * x;
  if (y == 0.5f) return sqrt(x);
  const float magnitude = pow(fabs(x), y);
  if (y != floor(y)) return x < 0.0f && x != -INFINITY ? NAN : magnitude;
  return fmod(y, 2.0f) == 0.0f ? magnitude : copysign(magnitude, x);
}

// The threads that share a row are one SIMD group, or a whole threadgroup of 8 of them.
template <uint LANES>
inline float row_sum(float value, threadgroup float* shared, uint lane) {
  value = simd_sum(value);
  if (LANES == 32) return value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (lane % 32 == 0) shared[lane / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  for (uint i = 0; i < LANES / 32; ++i) total += shared[i];
  return total;
}

// simd_max drops a NaN, so the sum finds that.
template <uint LANES>
inline float row_max(float value, threadgroup float* shared, uint lane) {
  const float nans = row_sum<LANES>(value != value ? 1.0f : 0.0f, shared, lane);
  value = simd_max(value);
  if (LANES > 32) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (lane % 32 == 0) shared[lane / 32] = value;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = 0; i < LANES / 32; ++i) value = fmax(value, shared[i]);
  }
  return nans > 0.0f ? NAN : value;
}
