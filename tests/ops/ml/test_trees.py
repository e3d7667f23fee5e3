import numpy as np
import pytest
import torch
from onnx import numpy_helper

import onnx_mps
from onnx_mps.ops.ml import trees
from tests.support.ml_checks import check, ml_model, run

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
CORNERS = np.float32([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, 0.1, np.nextafter(np.float32(0.1), 1), 1, np.inf, np.nan])
SIDES = np.float32([[-1], [1]])


def forest(rng, prefix, targets, count=4):
    """Trees of seven nodes in every mode, which split where floats are hardest to compare."""
    nodes, leaves = 7 * count, np.tile(np.arange(3, 7), count)
    return {
        "nodes_treeids": np.repeat(np.arange(count), 7).tolist(),
        "nodes_nodeids": list(range(7)) * count,
        "nodes_modes": [str(rng.choice(MODES)) if i % 7 < 3 else "LEAF" for i in range(nodes)],
        "nodes_featureids": rng.integers(0, 2, nodes).tolist(),
        "nodes_values": rng.choice(CORNERS, nodes).tolist(),
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * count,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * count,
        "nodes_missing_value_tracks_true": rng.integers(0, 2, nodes).tolist(),
        f"{prefix}_treeids": np.repeat(np.arange(count), 4).tolist(),
        f"{prefix}_nodeids": leaves.tolist(),
        f"{prefix}_ids": rng.integers(0, targets, len(leaves)).tolist(),
        f"{prefix}_weights": rng.standard_normal(len(leaves)).tolist(),
    }


def stump(prefix, ids, weights, **changes):
    """One tree that tells a negative first feature from a positive one."""
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0] * len(ids),
        f"{prefix}_nodeids": [1, 2] * (len(ids) // 2),
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights,
    } | changes


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
def test_every_mode_at_every_corner(device, aggregate, targets, monkeypatch):
    monkeypatch.setattr(trees, "MOST_ELEMENTS", 1000)
    rng, x = np.random.default_rng(targets), np.stack(np.meshgrid(CORNERS, CORNERS), 2).reshape(-1, 2)
    for _ in range(8):
        settings = {"n_targets": targets, "aggregate_function": aggregate}
        # onnxruntime leaves the base value off a target that got no vote.
        settings["base_values"] = [0.5] if targets == 1 else None
        check(device, *ml_model("TreeEnsembleRegressor", x, **settings, **forest(rng, "target", targets)))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_post_transforms(device, transform):
    tree = stump("target", [0, 0, 2, 2], [0.2, 0.7, 0.4, 0.1])
    model = ml_model("TreeEnsembleRegressor", SIDES, n_targets=3, post_transform=transform, **tree)
    check(device, *model)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize(("voted", "base"), [(0, None), (0, [0.01]), (1, None)])
@pytest.mark.parametrize("weights", [[-0.2, 0.3], [0.0, 0.7]])
def test_two_classes_with_one_score(device, transform, voted, base, weights):
    base = base and [-0.01]
    tree = stump("class", [voted] * 2, weights, base_values=base, post_transform=transform)
    check(device, *ml_model("TreeEnsembleClassifier", SIDES, outputs=2, classlabels_int64s=[5, 7], **tree))


def test_the_label_agrees_with_the_scores(device):
    """onnxruntime gives 1 for both samples, which is not even one of the labels."""
    tree = stump("class", [0, 0, 1, 1], [0.8, 0.1, 0.2, 0.9], classlabels_int64s=[5, 7])
    assert run(device, *ml_model("TreeEnsembleClassifier", SIDES, outputs=2, **tree))[0].tolist() == [5, 7]


def test_tensor_attributes_in_float64(device):
    tree = stump("target", [0, 0], None, nodes_values=None)
    tree["nodes_values_as_tensor"] = numpy_helper.from_array(np.float64([0.1, 0, 0]))
    tree["target_weights_as_tensor"] = numpy_helper.from_array(np.float64([2, -1]))
    x = np.float64([[0.1], [np.nextafter(0.1, 1)]])
    check(device, *ml_model("TreeEnsembleRegressor", x, n_targets=1, **tree))
    # float32 holds 0.1 a little too high.
    assert run(device, *ml_model("TreeEnsembleRegressor", np.float32([[0.1]]), n_targets=1, **tree))[0] == -1


def sets_model(x, **settings):
    tensor = numpy_helper.from_array
    return ml_model(
        "TreeEnsemble", x, version=5, n_targets=2, tree_roots=[0, 1], nodes_featureids=[0, 0],
        nodes_modes=tensor(np.uint8([6, 6])), nodes_splits=tensor(np.zeros(2, x.dtype)),
        membership_values=tensor(np.array([1, 7, 2, 4, np.nan, 0, np.nan], x.dtype)),
        nodes_truenodeids=[0, 2], nodes_trueleafs=[1, 1], nodes_falsenodeids=[1, 3], nodes_falseleafs=[1, 1],
        leaf_targetids=[0, 0, 1, 1], leaf_weights=tensor(np.array([2, -1, 0.5, 3], x.dtype)), **settings,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_membership(device, dtype):
    x = np.array([*range(9), 1.5, np.nan], dtype)[:, None]
    (y,) = run(device, *sets_model(x, nodes_missing_value_tracks_true=[1, 0]))
    assert y.dtype == dtype
    assert y[:, 0].tolist() == np.where(np.isin(x, [1, 2, 4, 7]) | np.isnan(x), 2, -1).ravel().tolist()
    assert y[:, 1].tolist() == np.where(x == 0, 0.5, 3).ravel().tolist()


def test_post_transform_1_is_softmax(device):
    """So says the specification; onnxruntime 1.32 swaps it with the logistic function."""
    (y,) = run(device, *sets_model(np.float32([[1]]), post_transform=1))
    np.testing.assert_allclose(y[0], torch.tensor([2.0, 3]).softmax(0), rtol=1e-6)


def test_half_precision_leaves_thresholds_alone(device):
    tree = stump("target", [0, 0], [1.0, 2.0], nodes_values=[0.9999, 0, 0], n_targets=1)
    module = onnx_mps.load(ml_model("TreeEnsembleRegressor", SIDES, **tree)[0]).to(device).half()
    assert module(torch.ones(1, 1)).item() == 2


@pytest.mark.parametrize("x", [np.float32([1]), np.zeros((0, 1), np.float32)])
def test_one_sample_as_a_vector_and_none(device, x):
    (y,) = run(device, *ml_model("TreeEnsembleRegressor", x, n_targets=1, **stump("target", [0, 0], [1.0, 2.0])))
    assert y.shape == (len(x), 1) and (y == 2).all()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "lacks"),
        ({"nodes_featureids": [0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"target_ids": [0, 4]}, "votes for none"),
    ],
)
def test_a_malformed_tree_is_a_file_error(damage, complaint):
    model, _ = ml_model("TreeEnsembleRegressor", SIDES, n_targets=1, **stump("target", [0, 0], [1.0, 2.0], **damage))
    with pytest.raises(onnx_mps.ModelFileError, match=f"node 'node'.*{complaint}"):
        onnx_mps.load(model)
