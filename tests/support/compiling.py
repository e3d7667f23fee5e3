"""Comparing compiled code with the plain path."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from onnx_mps.nn import compiling


@contextmanager
def plainly():
    """Meanwhile every block takes its plain path."""
    with mock.patch.object(compiling, "is_watched", lambda inputs: True):
        yield


def assert_close(found, expected, limit=1e-4):
    """Nested tensors have one shape and dtype, and differ by at most this share of the largest element."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours is theirs or ours == theirs
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0.0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=limit * max(largest, 1e-2), equal_nan=True)
