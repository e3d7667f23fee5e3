"""Groups of types and standard operators that several passes treat alike."""

from onnx import TensorProto

HALVES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
FLOATS = HALVES | {TensorProto.FLOAT, TensorProto.DOUBLE}
ELEMENTWISE = frozenset(
    """Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Cos Div Equal Exp Floor Greater
    GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Round Sign Sin Sqrt
    Sub Sum Where Xor""".split()  # noqa: SIM905
)
# Their result can share its first input's memory.
VIEWS = frozenset(
    {
        "Expand",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
        "onnx_mps.SwapAxes",
    }
)
REDUCTIONS = frozenset(
    {"ArgMax", "ArgMin", "CumSum", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}
)
# Their result's size comes from a value, not from an input's size.
GROWING = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
SIZE_KEEPING = (
    ELEMENTWISE | VIEWS | REDUCTIONS | {"Concat", "Gather", "GatherElements", "ScatterND", "Trilu"}
) - GROWING
