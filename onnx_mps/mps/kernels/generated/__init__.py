"""Shaders that are generated for a chain of elementwise operators: alone, after a convolution, or before a norm.

`chain.py` describes a chain and is its twin, `source.py` writes it into a template, `layout.py` tells the shader where
each operand's elements lie, and `checking.py` compiles and probes it. The other files are the three launchers.
"""
