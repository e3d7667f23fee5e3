"""Shaders that are written for the compiler, from the formulas that operators declare.

| File | Job |
|---|---|
| `expressions.py` | reads a formula, differentiates it, and writes it in Metal or computes it in torch |
| `lookups.py` | the functions that read whole tensors, such as a small convolution |
| `shader.py` | describes a shader, and the numbers that a launch of it takes |
| `source.py` | writes a shader's source |
| `checking.py` | compiles a shader, and tries it against its twin |
"""
