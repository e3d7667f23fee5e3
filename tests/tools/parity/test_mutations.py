"""The proof that the check is hard to fool: it catches every spoilt copy of a real model, and passes the model."""

from itertools import islice

import onnx
import pytest

import onnx_mps
from tests.support import zoo
from tests.support.mutations import mutants

pytestmark = pytest.mark.download

MUTANTS = {
    "unet_ts": 45,
    "unet_dynamo": 45,
    "silero_vad": 30,
    "ppocr_cls": 25,
    "yolov8_nudenet": 15,
    "mobilenetv3_ts": 10,
    "ppocr_det": 10,
    "minilm": 6,
    "minilm_int8": 12,
    "resnet18_qdq": 12,
    "resnet18_fp16": 6,
}
ROUNDED = ("_int8", "_qdq", "_fp16")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "unet_dynamo")) for name in MUTANTS]
)
def test_every_mutant_is_caught(name):
    model, feeds = onnx.load(zoo.build(name)), zoo.feeds(name)
    assert onnx_mps.check_parity(model, feeds, device="cpu").ok
    missed = [
        (mutant.change, mutant.effect)
        for mutant in islice(mutants(model, feeds, whole=name.endswith(ROUNDED)), MUTANTS[name])
        if onnx_mps.check_parity(mutant.model, feeds, reference=model, device="cpu").status != "disagrees"
    ]
    assert missed == []


def test_a_detector_with_its_class_heads_wiped_is_caught():
    module = onnx_mps.load(path := zoo.build("yolov8_nudenet"))
    heads = [weight for name, weight in module.named_parameters() if ".cv3." in name and name.endswith(".2.weight")]
    assert len(heads) == 3
    for weight in heads:
        weight.data.zero_()
    assert "cv3" in onnx_mps.check_parity(module, reference=path).first_divergence.text
