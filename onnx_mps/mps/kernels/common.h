// Apple's compiler miscompiles integer (x / A) % B unless the quotient passes through memory.
// torch works around the same fault in c10/metal/utils.h.
inline uint quotient_mod(uint x, uint divisor, uint modulus) {
  volatile uint quotient = x / divisor;
  return quotient % modulus;
}
