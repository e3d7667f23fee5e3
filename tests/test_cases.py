"""Small graphs that each stand for a kind of fault; `cases/index.json` says which."""

import json
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

import onnx_mps
from tests.graphs import assert_same

FOLDER = Path(__file__).with_name("cases")
INDEX = json.loads((FOLDER / "index.json").read_text())


def read_tensors(data_set, kind):
    paths = sorted(data_set.glob(f"{kind}_*.pb"), key=lambda path: int(path.stem.rpartition("_")[2]))
    return [onnx.load_tensor(path) for path in paths]


@pytest.mark.parametrize("name", INDEX)
def test_case(name, device):
    module = onnx_mps.load(FOLDER / name / "model.onnx").to(device)
    data_sets = sorted((FOLDER / name).glob("test_data_set_*"))
    assert data_sets
    for data_set in data_sets:
        feeds = {tensor.name: numpy_helper.to_array(tensor) for tensor in read_tensors(data_set, "input")}
        expected = [numpy_helper.to_array(tensor) for tensor in read_tensors(data_set, "output")]
        assert_same(module.run_numpy(feeds), expected, rtol=INDEX[name]["tolerance"], atol=INDEX[name]["tolerance"])
