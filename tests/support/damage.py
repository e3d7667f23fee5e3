"""Seeded damage to a serialised model."""

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor


def flip_bytes(contents, random):
    damaged = bytearray(contents)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(len(damaged))
        damaged[at] = random.choice([random.randrange(256), damaged[at] ^ 1 << random.randrange(8), 0, 1])
    return bytes(damaged)


def _fields(message):
    for field, value in message.ListFields():
        if field.name not in ("raw_data", "float_data", "doc_string", "value_info"):
            yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE and field.name != "value_info":
            for child in value if field.is_repeated else [value]:
                yield from _fields(child)


def change_a_field(contents, random):
    """Most flipped bytes land in a name or a weight. This reaches the structure."""
    model = onnx.ModelProto.FromString(contents)
    fields = list(_fields(model))
    message, field = random.choice(fields)
    value = getattr(message, field.name)

    def other(old):
        if isinstance(old, str | bytes):
            texts = [getattr(m, f.name) for m, f in fields if f is field]
            text = random.choice(texts)
            return random.choice([random.choice(text) if field.is_repeated else text] * 3 + [old[:0]])
        if field.type == FieldDescriptor.TYPE_ENUM:
            return random.choice(list(field.enum_type.values_by_number))
        if isinstance(old, float):
            return random.choice([0.0, -old, float("nan"), float("inf")])
        choices = [0, 1, old + 1, random.randrange(30), 2**31 - 1]
        return random.choice(choices + [-1, -7] * (field.cpp_type != FieldDescriptor.CPPTYPE_UINT64))

    is_message, action = field.type == FieldDescriptor.TYPE_MESSAGE, random.randrange(4)
    if not field.is_repeated:
        message.ClearField(field.name) if is_message or not action else setattr(message, field.name, other(value))
    elif action == 0 or (is_message and action > 1):
        del value[random.randrange(len(value))]
    elif action == 1:
        value.append(random.choice(value))
    else:
        at = random.randrange(len(value))
        value[at] = other(value[at])
    return model.SerializeToString()


def change_a_tensor(contents, random):
    """Another shape or type, with data to match, so that only the nodes that read it can object."""
    model = onnx.ModelProto.FromString(contents)
    tensors = [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")] + [*model.graph.initializer]
    if not tensors:
        return change_a_field(contents, random)
    tensor = random.choice(tensors)
    array = onnx.numpy_helper.to_array(tensor)
    flat, dtype = array.ravel(), random.choice(["float32", "float16", "float64", "int64", "uint8", "bool", "str"])
    shapes = [flat, flat[:0], flat[1:], flat[:1].squeeze(), array[None], array.T, np.full_like(array, 0)]
    with np.errstate(all="ignore"):
        changed = (
            array
            if array.dtype == object
            else random.choice([*shapes, array.astype(dtype), flat * 9, ~flat if flat.dtype == bool else -flat])
        )
    tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return model.SerializeToString()


KINDS = (flip_bytes, change_a_field, change_a_field, change_a_tensor)
