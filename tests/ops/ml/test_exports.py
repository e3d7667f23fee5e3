"""Real exports of scikit-learn and LightGBM, against onnxruntime."""

import functools

import numpy as np
import pytest
import torch

import onnx_mps
from tests.support.ml_checks import check, run

skl2onnx = pytest.importorskip("skl2onnx")
from sklearn import (  # noqa: E402
    compose,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
    tree,
)

pytestmark = pytest.mark.filterwarnings("ignore")

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((240, 5)).astype(np.float32)
COUNTS = RANDOM.integers(0, 6, X.shape)
WITH_GAPS = np.where(RANDOM.random(X.shape) < 0.2, np.nan, X).astype(np.float32)
VALUE = X[:, 0] + X[:, 1] * X[:, 2] + 0.5 * RANDOM.standard_normal(len(X))
TARGETS = {
    "two classes": np.where(VALUE > 0, 7, 3),
    "two names": np.where(VALUE > 0, "yes", "no"),
    "four names": np.array(["ant", "bee", "cat", "dog"])[np.digitize(VALUE, [-1, 0, 1])],
}
FITTED = slice(120)

CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "linear svc": svm.LinearSVC,
    "svc": svm.SVC,
    "svc with probabilities": lambda: svm.SVC(probability=True, random_state=0),
    "polynomial svc": lambda: svm.SVC(kernel="poly", coef0=0.5),
    "sigmoid svc": lambda: svm.NuSVC(kernel="sigmoid", nu=0.3),
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    # Of four trees, many samples get tied votes.
    "forest": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    "adaboost": lambda: ensemble.AdaBoostClassifier(n_estimators=3, random_state=0),
    "bayes": naive_bayes.GaussianNB,
    "neighbours": neighbors.KNeighborsClassifier,
    "perceptron": lambda: neural_network.MLPClassifier([4], max_iter=5, random_state=0),
}
OTHERS = {
    "regression": (linear_model.LinearRegression, X),
    "regression on integers": (linear_model.Ridge, COUNTS),
    "svr": (svm.SVR, X),
    "one-class svm": (svm.OneClassSVM, X),
    "forest with gaps": (lambda: ensemble.RandomForestRegressor(5, random_state=0), WITH_GAPS),
    "scaler in float64": (preprocessing.StandardScaler, X.astype(np.float64)),
    "forest on integers": (lambda: ensemble.RandomForestRegressor(5, random_state=0), COUNTS),
    "isolation forest": (lambda: ensemble.IsolationForest(n_estimators=3, random_state=0), X),
    "scaler on integers": (preprocessing.StandardScaler, COUNTS),
    "robust scaler": (preprocessing.RobustScaler, X),
    "normalizer": (lambda: preprocessing.Normalizer("l1"), X),
    "binarizer": (lambda: preprocessing.Binarizer(threshold=0.3), X),
    "imputer": (impute.SimpleImputer, WITH_GAPS),
    "one-hot": (lambda: preprocessing.OneHotEncoder(handle_unknown="ignore"), COUNTS),
    "one-hot of names": (preprocessing.OneHotEncoder, COUNTS.astype(str).astype(object)),
    "ordinal": (preprocessing.OrdinalEncoder, COUNTS.astype(str).astype(object)),
    "bins": (lambda: preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), X),
    "selection": (lambda: feature_selection.SelectKBest(feature_selection.f_regression, k=2), X),
}


def export(estimator, x, y, **settings):
    estimator.fit(x[FITTED], y[FITTED])
    return skl2onnx.to_onnx(estimator, x[:1], target_opset={"": 21, "ai.onnx.ml": 3}, **settings)


@functools.cache
def classifier(name, target):
    return export(CLASSIFIERS[name](), X, TARGETS[target])


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier(device, name, target):
    check(device, classifier(name, target), {"X": X})


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", OTHERS)
def test_regressor_or_transformer(device, name):
    make, x = OTHERS[name]
    check(device, export(make(), x, VALUE), {"X": x})


def test_neighbours_by_cdist(device):
    check(device, export(neighbors.KNeighborsRegressor(), X, VALUE, options={"optim": "cdist"}), {"X": X})


def test_a_pipeline_of_columns(device):
    columns = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.MinMaxScaler()), [0, 2]), ("passthrough", [1])
    )
    x = np.where([True, False, True, True, True], WITH_GAPS, X)
    check(device, export(pipeline.make_pipeline(columns, svm.SVC()), x, TARGETS["four names"]), {"X": x})


def test_dictionaries(device):
    types = skl2onnx.common.data_types
    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1.0, "b": 2.0}, {"c": 3.0}])
    kind = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1]))
    model = skl2onnx.convert_sklearn(vectorizer, initial_types=[("X", kind)], target_opset=21)
    check(device, model, {"X": {"c": 0.5, "a": 2.0, "z": 9.0}})


@pytest.mark.parametrize("target", ["value", *TARGETS])
def test_lightgbm_with_gaps_and_categories(device, target):
    lightgbm, onnxmltools = pytest.importorskip("lightgbm"), pytest.importorskip("onnxmltools")
    kind = lightgbm.LGBMRegressor if target == "value" else lightgbm.LGBMClassifier
    x = np.column_stack([WITH_GAPS, np.digitize(VALUE, [-1, 0, 1]) ^ COUNTS[:, 0] // 4]).astype(np.float32)
    booster = kind(n_estimators=6, min_child_samples=5, min_data_per_group=5, n_jobs=1, verbose=-1)
    booster.fit(x[FITTED], TARGETS.get(target, VALUE)[FITTED], categorical_feature=[5])
    types = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, 6]))]
    model = onnxmltools.convert_lightgbm(booster, initial_types=types)
    assert b"BRANCH_EQ" in model.SerializeToString()
    check(device, model, {"X": x})


def test_tied_votes_go_as_in_scikit_learn(device):
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    model = export(forest, X, TARGETS["four names"])
    assert run(device, model, {"X": X})[0].tolist() == forest.predict(X).tolist()


@pytest.mark.parametrize("make", [CLASSIFIERS[name] for name in ("logistic", "svc", "forest", "boosting")])
def test_numeric_models_stay_on_the_device(counts, make):
    estimator, options = make(), {"zipmap": False}
    module, x = onnx_mps.load(export(estimator, X, TARGETS["two classes"], options=options)).to("mps"), torch.tensor(X)
    x = x.to("mps")
    counts.clear()
    assert all(y.is_mps for y in module(x))
    assert not counts.waits and not counts.uploads


@pytest.mark.parametrize("name", ["logistic", "svc with probabilities", "forest"])
def test_a_file_for_one_sample_takes_a_batch_at_once(device, name):
    estimator = CLASSIFIERS[name]().fit(X, TARGETS["four names"])
    types = [("X", skl2onnx.common.data_types.FloatTensorType([1, 5]))]
    settings = {"options": {"zipmap": False}, "target_opset": {"": 21, "ai.onnx.ml": 3}}
    module = onnx_mps.load(skl2onnx.convert_sklearn(estimator, initial_types=types, **settings)).to(device)
    labels, probabilities = module.run_numpy({"X": X})
    assert labels.tolist() == estimator.predict(X).tolist() and not module.onnx_sizes.batch.obstacle
    np.testing.assert_allclose(probabilities, estimator.predict_proba(X), atol=1e-5)
