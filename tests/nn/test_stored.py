"""What users have stored with an earlier release still opens."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import onnx_mps
from onnx_mps.nn.storage import pickling
from tests.graphs import assert_same, run_onnxruntime
from tests.nn.models import loaded

FOLDERS = [Path(__file__).parent / "stored" / f"format-{number + 1}" for number in range(pickling.FORMAT)]
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@each_format
def test_a_stored_module_runs_and_saves(folder, device, path):
    module = torch.load(folder / "module.pt", map_location=device, weights_only=False)
    onnx_mps.save_onnx(module, path)
    x = np.random.default_rng(0).standard_normal((3, 3, 5, 4), np.float32)
    for flag in (True, False):
        feeds = {"x": x, "ids": np.array([[0], [8], [-2]]), "flag": np.array(flag)}
        expected = run_onnxruntime(folder / "model.onnx", feeds)
        assert_same(module.run_numpy(feeds), expected)
        assert_same(run_onnxruntime(path, feeds), expected, 0, 0)


@each_format
def test_a_stored_state_dict_still_fits(folder):
    state = onnx_mps.load(folder / "model.onnx").state_dict()
    assert {key: list(tensor.shape) for key, tensor in state.items()} == json.loads((folder / "state.json").read_text())


def test_a_newer_format_is_refused(monkeypatch):
    stored = pickle.dumps(loaded("text"))
    monkeypatch.setattr(pickling, "FORMAT", pickling.FORMAT - 1)
    with pytest.raises(onnx_mps.OnnxMpsError, match="Upgrade"):
        pickle.loads(stored)
