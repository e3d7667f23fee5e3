import numpy as np
import pytest
import torch

from onnx_mps.ops.standard import sequence
from tests.support.layer_checks import check
from tests.support.samples import int64


@pytest.mark.parametrize("split", [None, int64(2), int64([1, 0, 4])], ids=str)
@pytest.mark.parametrize("keepdims", [0, 1])
def test_split_to_sequence(split, keepdims, device):
    x = np.arange(10, dtype=np.float32).reshape(2, 5)
    attributes = {"keepdims": keepdims} if split is None else {}
    check(device, "SplitToSequence", [x, split], axis=-1, **attributes)


def test_edits_leave_the_original_sequence_alone():
    a, b, c = torch.arange(3)
    original = [a, b]
    assert sequence.sequence_insert(original, c, -1) == [a, c, b]
    assert sequence.sequence_erase(original, -2) == [b]
    assert original == [a, b]


@pytest.mark.parametrize("position", [2, -3])
def test_position_outside_the_sequence(position):
    with pytest.raises(ValueError, match="outside a sequence of length 2"):
        sequence.sequence_erase(list(torch.arange(2)), position)
