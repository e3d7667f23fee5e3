"""ONNX's node cases, cut down to one sample and declared so, take three."""

import numpy as np
import onnx
import pytest

import onnx_mps
from tests.support.node_cases import CASES, as_arrays, with_settings_stored


def for_one_sample(case):
    """The model, and its inputs' first samples. None unless it takes plain tensors, the first with several axes."""
    model, arrays = with_settings_stored(case.model, as_arrays(case.data_sets[0][0]))
    if not arrays or not all(isinstance(x, np.ndarray) and x.dtype.kind in "fiub" and x.size for x in arrays):
        return None
    if arrays[0].ndim < 2 or arrays[0].dtype != np.float32:
        return None
    arrays = [x[:1] if x.shape[:1] == arrays[0].shape[:1] else x for x in arrays]
    for info, x in zip(model.graph.input, arrays):
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, x.shape))
    for info in model.graph.output:
        info.ClearField("type")
    return model, arrays


@pytest.mark.long
def test_three_samples_give_what_each_gives_alone():
    rng, checked = np.random.default_rng(0), 0
    for name, case in CASES.items():
        is_random = any(word in name for word in ("random", "bernoulli", "training", "multinomial"))
        is_measure = name.startswith(("test_shape", "test_size"))  # a caller is told the real shape
        if is_random or is_measure or "_expanded" in name or not (cut := for_one_sample(case)):
            continue
        module = onnx_mps.load(cut[0])
        first = dict(zip(module.input_names, cut[1]))
        if (batch := module.onnx_sizes.batch) is None:
            continue
        axes = {module.input_names[position]: axis for position, axis in batch.axes.items()}
        floats = [key for key in axes if first[key].dtype == np.float32]
        samples = [first | {key: first[key] * np.float32(rng.uniform(0.5, 1)) for key in floats} for _ in range(3)]
        try:
            expected = [module.run_numpy(sample) for sample in samples]
        except onnx_mps.ExecutionError:  # the case's other inputs do not fit one sample
            continue
        found = module.run_numpy(first | {key: np.concatenate([x[key] for x in samples], axes[key]) for key in axes})
        for result, parts, join in zip(found, zip(*expected), batch.joins):
            if isinstance(result, np.ndarray) and result.dtype.kind in "fiub":
                is_stacked = join == "stack" or not parts[0].ndim
                joined = parts[0] if join == "same" else np.stack(parts) if is_stacked else np.concatenate(parts, join)
                np.testing.assert_allclose(result, joined, 2e-3, 1e-4, strict=True, err_msg=name)
        checked += 1
    assert checked > 500
