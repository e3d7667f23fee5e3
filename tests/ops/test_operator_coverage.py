"""The registry against ONNX's schemas, and the documentation against the registry."""

import onnx
import pytest
from onnx import AttributeProto, helper

from docs import operator_table
from onnx_mps.analysis.support import REVIEWED_OPSET
from onnx_mps.ir.operators import find

SCHEMAS = [schema for versions in operator_table.schemas().values() for schema in versions]
REVIEWED = [schema for schema in SCHEMAS if schema.since_version <= REVIEWED_OPSET]
NUMBERS_AND_TEXT = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)


def label(schema):
    return f"{schema.name}-{schema.since_version}"


def gaps(schema):
    if operator_table.route(schema) is None:
        yield "nothing computes it"
    operator = find("", schema.name, schema.since_version)
    if operator is None:
        return
    signature = operator.signature
    parameters = {parameter.name: parameter for parameter in signature.inputs} | signature.attributes
    for name, attribute in schema.attributes.items():
        if name not in parameters:
            yield f"no parameter for the attribute {name}"
        elif parameters[name].required and not attribute.required:
            yield f"the attribute {name} is required"
        elif attribute.default_value.type in NUMBERS_AND_TEXT and parameters[name].default is not None:
            default = helper.get_attribute_value(attribute.default_value)
            # GridSample's "bilinear" was renamed, and one function serves both spellings.
            default = default.decode().replace("bilinear", "linear") if isinstance(default, bytes) else default
            if parameters[name].default != pytest.approx(default):
                yield f"the default of {name} is not {default}"
    for index, formal in enumerate(schema.inputs):
        parameter = signature.input_at(index)
        if parameter is None or (formal.option == formal.option.Variadic and signature.variadic is None):
            yield f"no parameter for the input {formal.name}"
        elif formal.option == formal.option.Optional and parameter.required and not parameter.optional:
            yield f"the input {formal.name} is required"
    if operator.outputs is not None and operator.outputs < schema.max_output:
        yield "too few outputs"


def test_every_version_is_covered_with_all_its_attributes_inputs_and_outputs():
    assert [f"{label(schema)}: {gap}" for schema in REVIEWED for gap in gaps(schema)] == []


def test_no_schema_is_newer_than_those_reviewed():
    newer = [label(schema) for schema in SCHEMAS if schema.since_version > REVIEWED_OPSET]
    if newer:
        # `load` refuses these, so a newer onnx must not fail the suite.
        pytest.xfail(f"review these, then raise REVIEWED_OPSET: {', '.join(newer)}")
    assert len(REVIEWED) == len(SCHEMAS)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < REVIEWED_OPSET, reason="this onnx lacks the newest schemas")
def test_the_operator_page_is_current():
    assert operator_table.PAGE.read_text() == operator_table.current_page(), "run python docs/operator_table.py"
