"""Opens `state_dict`s and pickled modules of format 1.

The rules by which format 1 chose roles, layers and names are frozen here, in `roles`, `names` and `replay`.
"""
