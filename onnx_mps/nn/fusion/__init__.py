"""Rewrites for speed that only the running code has: chains in one launch, and tables that are made once.

They are applied to a copy of a block's graph as it becomes a Python function. So the graph that users and tools see
keeps a node for each operator and a call for each layer, and nothing here can affect a name or a saved file.
`lowering/fusable.py` has marked the nodes that may take part.
"""
