import numpy as np
import onnx
import pytest

from onnx_mps.integrations.onnxruntime.real import CPU, RealSession
from onnx_mps.tools import bench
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
