// QuantizeLinear and DequantizeLinear in one. `steps` holds the scale, and the lowest and highest multiple of it.
kernel void fake_quantize(
    device T* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    constant float* steps [[buffer(2)]],
    uint index [[thread_position_in_grid]]) {
  out[index] = T(fmin(fmax(rint(float(x[index]) / steps[0]), steps[1]), steps[2]) * steps[0]);
}
