"""What operators declare about themselves."""

import re
from typing import get_args

import pytest

from onnx_mps.analysis import kinds
from onnx_mps.ir.operators import AxisRule, operators


@pytest.mark.parametrize("field", ["moves", "operands", "scales", "shared", "weights"])
def test_declared_inputs_exist(field):
    for operator in operators():
        signature = operator.signature
        names = {parameter.name for parameter in (*signature.inputs, signature.variadic) if parameter}
        assert set(getattr(operator, field)) <= names, operator.name


def test_every_rule_for_axes_is_declared_by_some_operator():
    assert {operator.axes for operator in operators()} - {None} == set(get_args(AxisRule))


def test_no_quantised_operator_or_scale_is_left_undeclared():
    for operator in operators():
        if re.search(r"[Qq]uantize|^Q[A-Z]|Integer|NBits|Bnb", operator.name):
            assert operator.quantized, operator.name
            scales = {parameter.name for parameter in operator.signature.inputs if "scale" in parameter.name}
            assert scales <= set(operator.scales), operator.name


def test_families_hold_qualified_kinds():
    assert {"Add", "Sigmoid", "com.microsoft.BiasGelu"} <= kinds.ELEMENTWISE
    assert {"Reshape", "onnx_mps.SwapAxes"} <= kinds.VIEWS < kinds.MOVING
    assert "com.microsoft.QAttention" in kinds.ROUNDING
    assert "DequantizeLinear" in kinds.QUANTIZED - kinds.ROUNDING
