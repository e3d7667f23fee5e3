"""Opens what was stored in format 1: `state_dict`s, whose keys have since changed, and pickled modules.

Both rest on one fact: whatever a weight is called, it belongs to the same tensor of the file.
"""
