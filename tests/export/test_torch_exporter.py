"""`torch.onnx.export` of a loaded module keeps the same axes open on every device."""

import onnx
import pytest
import torch

from tests.support import export_models as networks
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.nn_models import EXPORTERS, dynamic_axes, export, inputs, loaded


def assert_open(module, exporter, axes, example, other, device):
    proto = onnx.load_from_string(
        export(module.to(device), tuple(x.to(device) for x in example), exporter, axes, output_names=["y"])
    )
    assert all(
        port.type.tensor_type.shape.dim[axis].dim_param for port, each in zip(proto.graph.input, axes) for axis in each
    )
    with torch.no_grad():
        expected = module(*(x.to(device) for x in other)).numpy(force=True)
    assert_same([expected], run_onnxruntime(proto, {f"x{i}": x.numpy() for i, x in enumerate(other)}), atol=1e-4)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ["text", "vision"])
@pytest.mark.long
def test_a_model_keeps_its_axes_open(name, exporter, accelerator):
    assert_open(loaded(name), exporter, dynamic_axes(name), inputs(name, 0), inputs(name, 1), accelerator)


@pytest.mark.long
def test_a_chain_of_its_blocks_keeps_them_open(accelerator):
    trunk = torch.nn.Sequential(*list(networks.loaded("network").children())[:2]).eval()
    example, other = networks.inputs("network", 0, batch=2), networks.inputs("network", 1)
    assert_open(trunk, "dynamo", [(0, 2, 3)], example, other, accelerator)
