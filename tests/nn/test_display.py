"""`print` and the notebook summary."""

from html.parser import HTMLParser

import numpy as np
from onnx import helper
from torch import nn

import onnx_mps
from tests.support.graphs import make_model
from tests.support.nn_models import inputs, loaded


class Page(HTMLParser):
    def __init__(self, module):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(module._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_print_shows_repeated_blocks_once():
    module = loaded("text")
    text = str(module)
    assert "(0-2): 3 x Block(" in text
    assert text.count("(query): Linear(in_features=16, out_features=16, bias=True)") == 1
    assert "(gain): Parameter[16]" in text
    assert "eps=1e-05" in text
    assert len(text.splitlines()) < 20
    module.blocks[1].key = nn.Linear(16, 16, bias=False)
    assert str(module).count("(query)") == 3


def test_the_summary_has_ports_counts_and_device(device):
    module = loaded("vision").to(device)
    total = sum(parameter.numel() for parameter in module.parameters())
    module.fc.requires_grad_(False)
    page = Page(module)
    assert "details" in page.tags
    for fact in (f"{total:,} parameters", f"{total - 65:,} trainable", device, "x0 float32[axis0, 3, axis2, axis3]"):
        assert fact in page.text


def test_declared_outputs_are_marked_once_a_head_is_resized():
    module = loaded("vision")
    module.fc = nn.LazyLinear(3)
    assert "changed size" not in str(module) + Page(module).text
    module(*inputs("vision"))
    assert "changed size" in str(module)


def test_names_stay_text():
    name, x = "<script>alert(1)</script>\x1b[2J", np.ones((2, 2), np.float32)
    model = make_model(
        [helper.make_node("MatMul", [name, f"{name}.weight"], ["y"])], {name: x}, ["y"], {f"{name}.weight": x}
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<img src=x>"
    module = onnx_mps.load(model)
    page = Page(module)
    assert page.tags.isdisjoint({"script", "img"})
    assert "<script>alert(1)</script>" in page.text
    assert "\x1b" not in page.text + str(module)
