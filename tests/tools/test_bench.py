import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.onnxruntime_internals import CPU, RealSession
from onnx_mps.tools import bench
from onnx_mps.tools.cli import app
from tests.support import quantized
from tests.support.graphs import node_model


@pytest.mark.parametrize(("factor", "verdict"), [(1, "agrees"), (1.1, "disagrees: relative error 1.0e-01")])
def test_coreml_runs_as_an_ml_program_and_is_checked(path, monkeypatch, factor, verdict):
    asked = {}

    class StandIn(RealSession):
        def __init__(self, model, options, provider, provider_options):
            super().__init__(model)
            asked[provider], self.factor = provider_options, 1 if provider == CPU else factor

        def run(self, *arguments):
            return [result * self.factor for result in super().run(*arguments)]

    monkeypatch.setattr(bench, "RealSession", StandIn)
    monkeypatch.setattr(bench, "real_providers", lambda: ["CoreMLExecutionProvider", CPU])
    model, feeds = node_model("Neg", [np.ones(3, np.float32)])
    onnx.save(model, path)
    coreml = bench.bench(path, feeds, ["cpu"], {}, 2, 0, lambda *_: None).timings[-1]
    assert asked["CoreMLExecutionProvider"] == {"ModelFormat": "MLProgram"}
    assert (coreml.runner, coreml.note) == ("onnxruntime CoreML", verdict) and coreml.median_ms > 0


@pytest.mark.parametrize(
    ("way", "options"), [("qdq", ["--lora", "2"]), ("4-bit", ["--lora", "2"]), (None, ["--train"])]
)
@pytest.mark.long
def test_a_training_step_is_timed_on_every_device(path, accelerator, way, options):
    path.write_bytes(quantized.quantized("text", way) if way else quantized.exported("text").SerializeToString())
    result = CliRunner().invoke(app, ["bench", str(path), "--runs", "2", "--warm-up", "0", "--json", *options])
    report = json.loads(result.stdout)
    assert report["training"] == f"training steps of {'LoRA of rank 2' if way else 'all weights'}"
    assert [timing["runner"] for timing in report["timings"]] == [f"onnx-mps {accelerator}", "onnx-mps cpu"]
    assert all(timing["median_ms"] > 0 and "first step" in timing["note"] for timing in report["timings"])


@pytest.mark.parametrize(("options", "message"), [({"train": True}, "no float weights"), ({"lora": 2}, "cannot add")])
def test_a_model_with_nothing_to_train_is_refused(path, options, message):
    model, feeds = node_model("Neg", [np.ones(3, np.float32)])
    onnx.save(model, path)
    with pytest.raises(onnx_mps.InputError, match=message):
        bench.bench(path, feeds, ["cpu"], {}, 2, 0, lambda *_: None, **options)


def test_a_model_that_onnxruntime_cannot_run_is_timed_on_given_inputs_only(path):
    onnx_mps.register_op("Twice", domain="bench")(lambda x: 2 * x)
    model, feeds = node_model("Twice", [np.ones(3, np.float32)], domain="bench")
    onnx.save(model, path)
    ours, theirs = bench.bench(path, feeds, ["cpu"], {}, 2, 0, lambda *_: None).timings[:2]
    assert (ours.note, theirs.median_ms) == ("unchecked", None) and ours.median_ms > 0
    assert not bench.bench(path, None, ["cpu"], {}, 2, 0, lambda *_: None).timings
