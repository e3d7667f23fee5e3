"""The compiler: from a graph of operators to straight-line code for its forward and backward pass on mps.

It sees operators, never modules. `nn/tracing.py` gives it the graph of what a block does now.

| File | Job |
|---|---|
| `guard.py` | tells whether the modules are still as they were traced |
| `region.py` | runs a graph as a row of segments, and compiles one when none fits |
| `segment.py` | one compiled stretch of the graph, and its place in autograd |
| `translation.py` | goes through a segment's nodes, and gives each to its rule in `rules/` |
| `tape.py` | the operations that rules are written in, their gradients, and what is saved for those |
| `values.py`, `views.py` | tensors that may not be computed yet, and operations on them that launch nothing |
| `schedule.py`, `launches.py` | decide what is stored, and what shares a launch |
| `symbols.py` | sizes that change from call to call |
| `writing.py` | turns a schedule into Python |
"""
