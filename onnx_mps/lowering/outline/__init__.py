"""Outlining: the flat fx graph becomes one program for each module of the original.

`nodes` sorts the nodes, `calls` finds each call of each module, `extract` makes a graph of a call, and `outliner`
repeats that until every module that is left has one program for all its calls.
"""
