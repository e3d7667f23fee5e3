"""All that is particular to the Apple GPU: workarounds for torch's MPS backend, and Metal kernels."""
