import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx_mps
from tests.support.ml_checks import check, ml_model, run, strings

ROWS = np.array([[1, -4, 2], [-3, -1, -2], [0, 0, 0]])
ANIMALS = strings("owl", "yak", "emu")
SUPPORT = {"support_vectors": [1.0, 0, 2, -1, 1, 0, 0, 3, 1], "kernel_params": [0.1, 0.5, 2]}
TYPES = [np.float32, np.float64, np.int64, np.int32]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"offset": [0.5, 1.25, 0], "scale": [0.3, 1, 2]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", {"inputdimensions": [2]}),
        ("FeatureVectorizer", {"inputdimensions": [5]}),
        ("LinearClassifier", {"coefficients": [1.0, 2, 3], "intercepts": [0.5], "classlabels_ints": [5, 7]}),
        (
            "SVMClassifier",
            {
                "coefficients": [1.0, 2, 3, 0, -1, 1, 2, 0, 0],
                "rho": [0.5],
                "classlabels_ints": [5, 7, 9],
                "kernel_params": [0.0] * 3,
            },
        ),
    ],
)
def test_every_numeric_input_type(device, op_type, attributes, dtype, rank):
    x = (ROWS if rank == 2 else ROWS[0]).astype(dtype)
    check(device, *ml_model(op_type, x, outputs=1 + op_type.endswith("Classifier"), **attributes))


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_support_vector_kernels(device, kernel, transform):
    x, settings = (
        ROWS.astype(np.float32),
        SUPPORT | {"kernel_type": kernel, "coefficients": [0.5, -1, 0.25], "rho": [0.1]},
    )
    check(device, *ml_model("SVMRegressor", x, n_supports=3, **settings))
    settings |= {"vectors_per_class": [1, 2], "classlabels_strings": ["no", "yes"], "post_transform": transform}
    check(device, *ml_model("SVMClassifier", x, outputs=2, **settings))


CASES = {
    "names to numbers": ("CategoryMapper", ANIMALS, {"cats_strings": ["emu", "owl"], "cats_int64s": [2, 1]}),
    "numbers to names": ("CategoryMapper", ROWS, {"cats_strings": ["a", "b", "c"], "cats_int64s": [2, 1, 1]}),
    "version 1 from names": ("LabelEncoder", ANIMALS, {"version": 1, "classes_strings": ["emu", "owl"]}),
    "version 1 to names": ("LabelEncoder", ROWS, {"version": 1, "classes_strings": ["emu", "owl"]}),
    "a NaN key": (
        "LabelEncoder",
        np.float32([np.nan, 1, -0.0, 2]),
        {"version": 4, "keys_floats": [np.nan, 1, 0], "values_int64s": [5, 6, 7]},
    ),
    "large keys": ("LabelEncoder", np.array([2**40, 2**40 + 1]), {"keys_int64s": [2**40 + 1], "values_floats": [0.5]}),
    "names to names": ("LabelEncoder", ANIMALS, {"keys_strings": ["owl"], "values_strings": ["bird"]}),
    "a scalar": ("LabelEncoder", np.array("owl", object), {"keys_strings": ["owl"], "values_int64s": [3]}),
    "tensor attributes": (
        "LabelEncoder",
        np.float64([0.1, 0.2]),
        {
            "version": 4,
            "keys_tensor": numpy_helper.from_array(np.float64([0.1])),
            "values_tensor": numpy_helper.from_array(np.float64([1e300])),
            "default_tensor": numpy_helper.from_array(np.float64([-2])),
        },
    ),
    "one-hot of floats": ("OneHotEncoder", np.float32([[1.7], [9], [0]]), {"cats_int64s": [1, 0]}),
    "one-hot of names": ("OneHotEncoder", ANIMALS, {"cats_strings": ["owl", "emu"]}),
    "imputed integers": ("Imputer", ROWS, {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": 0}),
    "imputed zeros": ("Imputer", np.float32(ROWS), {"imputed_value_floats": [0.5], "replaced_value_float": 0.0}),
    "two targets": (
        "LinearRegressor",
        np.float32(ROWS),
        {"coefficients": [1.0, 2, 3, 0, -1, 1], "intercepts": [0.5, 1], "targets": 2, "post_transform": "SOFTMAX"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(device, name):
    op_type, x, attributes = CASES[name]
    check(device, *ml_model(op_type, x, **attributes))


@pytest.mark.parametrize("x", [ROWS, ROWS[0], ANIMALS, np.float32([ROWS])])
def test_array_feature_extractor(device, x):
    check(device, *ml_model("ArrayFeatureExtractor", x, [[2], [0]]))


def test_an_unknown_category_can_be_an_error(device):
    with pytest.raises(onnx_mps.ExecutionError, match=r"'node'.*does not know"):
        run(device, *ml_model("OneHotEncoder", ROWS, cats_int64s=[0, 1], zeros=0))


@pytest.mark.parametrize(
    ("op_type", "value_type", "attributes"),
    [
        ("DictVectorizer", TensorProto.FLOAT, {"int64_vocabulary": [3, 2, 1]}),
        ("DictVectorizer", TensorProto.DOUBLE, {"int64_vocabulary": [3, 2, 1]}),
        ("CastMap", TensorProto.FLOAT, {"cast_to": "TO_INT64"}),
        ("CastMap", TensorProto.FLOAT, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_maps(device, op_type, value_type, attributes):
    model, _ = ml_model(op_type, ROWS, **attributes)
    values = helper.make_tensor_type_proto(value_type, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    feeds = {"x0": {3: 2.5, 1: -1.0}}
    expected = {"DictVectorizer": [2.5, 0, -1], "CastMap": [-1, 2] if "cast_to" in attributes else [0, -1, 0, 2.5, 0]}
    (y,) = run(device, model, feeds)
    assert y.tolist() == [expected[op_type]] and (y.dtype == np.float64) == (value_type == TensorProto.DOUBLE)
