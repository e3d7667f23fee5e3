"""Pickles and `state_dict`s, and the migrations of their released formats."""
