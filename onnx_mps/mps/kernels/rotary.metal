// Rotary embedding with its look-up: turns pairs of each head's elements by the angles of the token's position.

// The grid is (the head's size; the inner of tokens and heads; batch times the outer of them).
kernel void rotary(
    device T* out [[buffer(0)]],
    device const T* x [[buffer(1)]],
    device const T* cosines [[buffer(2)]],
    device const T* sines [[buffer(3)]],
    device const long* positions [[buffer(4)]],
    constant long* sizes [[buffer(5)]],
    uint3 place [[thread_position_in_grid]]) {
  const uint outer = uint(sizes[0]), inner = uint(sizes[1]), size = uint(sizes[2]), pairs = uint(sizes[3]);
  const bool interleaved = sizes[4] != 0, heads_first = sizes[5] != 0;
  const uint d = place.x, head_start = (place.z * inner + place.y) * size;
  if (d >= 2 * pairs) {
    out[head_start + d] = x[head_start + d];
    return;
  }
  const uint entry = place.z / outer, token = heads_first ? place.y : place.z - entry * outer;
  const long position = positions[long(entry) * sizes[6] + long(token)];
  // A shader cannot raise.
  if (position < 0 || position >= sizes[7]) {
    out[head_start + d] = T(NAN);
    return;
  }
  const bool second = interleaved ? (d & 1u) != 0 : d >= pairs;
  const uint other = interleaved ? d ^ 1u : second ? d - pairs : d + pairs;
  const long at = position * sizes[8] + long(interleaved ? d >> 1 : min(d, other));
  const float sine = second ? float(sines[at]) : -float(sines[at]);
  out[head_start + d] = T(float(x[head_start + d]) * float(cosines[at]) + float(x[head_start + other]) * sine);
}
