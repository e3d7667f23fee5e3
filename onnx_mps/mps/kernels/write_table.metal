// Copies a few numbers from the launch's own arguments into a tensor.
kernel void write_table(
    device long* table [[buffer(0)]], constant long* items [[buffer(1)]], uint i [[thread_position_in_grid]]) {
  table[i] = items[i];
}

kernel void write_float_table(
    device T* table [[buffer(0)]], constant float* items [[buffer(1)]], uint i [[thread_position_in_grid]]) {
  table[i] = T(items[i]);
}
