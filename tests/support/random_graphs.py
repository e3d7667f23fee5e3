"""Seeded random graphs with every size baked in, whose operators pay no heed to where the batch is."""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class RandomGraph:
    """Each method adds a few nodes after `x`, whose shape it is given, and returns their result and its shape."""

    def __init__(self, seed, opset):
        self.random, self.numbers, self.opset = random.Random(seed), np.random.default_rng(seed), opset
        self.nodes, self.tensors, self.shapes = [], [], {}

    def model(self, batch, steps):
        inputs = {name: (batch, *self.random.choices([1, 2, 3, 4], k=self.random.randint(1, 3))) for name in "ab"}
        self.shapes.update(inputs)
        methods = [method for name, method in vars(RandomGraph).items() if name.startswith("add_")]
        last = "a"
        for _ in range(steps):
            x = last if self.random.random() < 0.8 else self.random.choice(list(self.shapes))
            made = self.random.choice(methods)(self, x, self.shapes[x])
            if made and 0 < math.prod(made[1]) < 2000 and len(made[1]) < 6:
                last, self.shapes[made[0]] = made[0], tuple(made[1])
        declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
        result = helper.make_tensor_value_info(self.node("Tanh", last), TensorProto.FLOAT, self.shapes[last])
        graph = helper.make_graph(self.nodes, "random", declared, [result], self.tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8), inputs

    def stored(self, array):
        self.tensors.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.tensors)}"))
        return self.tensors[-1].name

    def floats(self, shape):
        return self.stored(self.numbers.standard_normal(shape, np.float32))

    def node(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.stored(np.array(x, np.int64)) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def with_axes(self, op, x, axes, since, **attributes):
        return (
            self.node(op, x, axes, **attributes) if self.opset >= since else self.node(op, x, axes=axes, **attributes)
        )

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def operand(self, shape):
        """A stored tensor, or an earlier value cut and repeated to that shape."""
        size = math.prod(shape)
        if self.random.random() < 0.3:
            return self.floats(shape)
        fitting = [name for name, other in self.shapes.items() if math.prod(other) == size]
        other = self.random.choice(fitting or list(self.shapes))
        if not fitting:
            other = self.node("Slice", self.node("Tile", self.node("Reshape", other, [-1]), [size]), [0], [size])
        return other if self.shapes.get(other) == tuple(shape) else self.node("Reshape", other, shape)

    def add_reshape(self, x, shape):
        sizes, left = [], math.prod(shape)
        for _ in range(self.random.randint(0, 3)):
            sizes.append(self.random.choice([n for n in range(1, left + 1) if left % n == 0]))
            left //= sizes[-1]
        sizes += [left] * (left > 1 or self.random.random() < 0.5)
        target = [0 if shape[i : i + 1] == (n,) and self.random.random() < 0.3 else n for i, n in enumerate(sizes)]
        if target and self.random.random() < 0.5:
            target[self.axis(target)] = -1
        return self.node("Reshape", x, target), sizes

    def add_reshape_like(self, x, shape):
        return shape and (self.node("Reshape", self.node("Reshape", x, [-1]), self.node("Shape", x)), shape)

    def add_count(self, x, shape):
        return self.node("Div", x, self.node("Cast", self.node("Size", x), to=TensorProto.FLOAT)), shape

    def add_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return shape and (self.node("Transpose", x, perm=order), [shape[axis] for axis in order])

    def add_unsqueeze(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return self.with_axes("Unsqueeze", x, [axis], 13), (*shape[:axis], 1, *shape[axis:])

    def add_squeeze(self, x, shape):
        if 1 in shape and self.random.random() < 0.7:
            axis = self.random.choice([axis for axis, size in enumerate(shape) if size == 1])
            return self.with_axes("Squeeze", x, [axis], 13), (*shape[:axis], *shape[axis + 1 :])
        return self.node("Squeeze", x), [size for size in shape if size != 1]

    def add_flatten(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return shape and (self.node("Flatten", x, axis=axis), (math.prod(shape[:axis]), math.prod(shape[axis:])))

    def broadcast_with(self, shape):
        other = [self.random.choice([1, size if size > 1 else 2]) for size in (1, *shape)]
        return other[self.random.randint(0, len(other)) :]

    def add_arithmetic(self, x, shape):
        other = self.broadcast_with(shape)
        operands = self.random.sample([x, self.operand(other)], 2)
        return self.node(self.random.choice(["Add", "Mul"]), *operands), np.broadcast_shapes(shape, other)

    def add_expand(self, x, shape):
        other = self.broadcast_with(shape) or [1]
        return self.node("Expand", x, other), np.broadcast_shapes(shape, other)

    def add_tile(self, x, shape):
        repeats = self.random.choices([1, 2], k=len(shape))
        return shape and (self.node("Tile", x, repeats), np.multiply(shape, repeats).tolist())

    def add_matmul(self, x, shape):
        if shape:
            other = self.random.choice(
                [shape[-1:], (shape[-1], 2), (*shape[:-2], shape[-1], 3), (2, 1, 1, shape[-1], 2)]
            )
            result = (np.zeros(shape[-4:]) @ np.zeros(other[-4:])).shape if len(shape) < 5 else None
            return result is not None and len(other) < 5 and (self.node("MatMul", x, self.operand(other)), result)

    def add_gemm(self, x, shape):
        if len(shape) == 2:
            flip = self.random.randint(0, 1)
            rows, inner = shape[::-1] if flip else shape
            bias = self.operand(self.random.choice([(3,), (rows, 3), (1, 1)]))
            return self.node("Gemm", x, self.operand((inner, 3)), bias, transA=flip), (rows, 3)

    def add_einsum(self, x, shape):
        if len(shape) == 3 and self.opset > 11:
            return self.node("Einsum", x, self.operand(shape[::2]), equation="ijk,ik->ji"), (shape[1], shape[0])

    def add_concat(self, x, shape):
        if shape:
            axis = self.axis(shape)
            other, result = ([n if i != axis else m for i, n in enumerate(shape)] for m in (2, shape[axis] + 2))
            return self.node("Concat", *self.random.sample([x, self.operand(other)], 2), axis=axis), result

    def add_along(self, x, shape):
        if shape:
            op, axis = self.random.choice(["Softmax", "LpNormalization", "CumSum"]), self.axis(shape)
            return self.node(op, x, axis) if op == "CumSum" else self.node(op, x, axis=axis), shape

    def add_reduce(self, x, shape):
        if shape:
            axes, keep = sorted({self.axis(shape), self.axis(shape)}), self.random.randint(0, 1)
            result = np.zeros(shape).sum(tuple(axes), keepdims=bool(keep)).shape
            return self.with_axes("ReduceMean", x, axes, 18, keepdims=keep), result

    def add_slice(self, x, shape):
        if shape:
            axis = self.axis(shape)
            start = self.random.randrange(shape[axis])
            end = self.random.choice([start + 1, shape[axis], 2**63 - 1])
            result = [n if i != axis else min(end, n) - start for i, n in enumerate(shape)]
            return self.node("Slice", x, [start], [end], [axis]), result

    def add_pad(self, x, shape):
        pads = self.random.choices([0, 0, 0, 1], k=2 * len(shape))
        return shape and (self.node("Pad", x, pads), [n + sum(pads[i :: len(shape)]) for i, n in enumerate(shape)])

    def indices(self, shape, size):
        """Stored ones, or the places of an earlier value's largest elements."""
        if self.random.random() < 0.5:
            return self.numbers.integers(-size, size, shape)
        return self.node(
            "ArgMax", self.node("Add", self.operand((*shape, size)), self.floats(size)), axis=-1, keepdims=0
        )

    def add_gather(self, x, shape):
        if shape:
            axis, picked = self.axis(shape), self.random.choice([(), (1,), (2, 3)])
            result = (*shape[:axis], *picked, *shape[axis + 1 :])
            return self.node("Gather", x, self.indices(picked, shape[axis]), axis=axis), result

    def add_gather_elements(self, x, shape):
        if shape:
            axis = self.axis(shape)
            result = [n if i != axis else 2 for i, n in enumerate(shape)]
            return self.node("GatherElements", x, self.indices(result, shape[axis]), axis=axis), result

    def add_gather_nd(self, x, shape):
        if shape:
            depth = self.random.randint(1, len(shape))
            return self.node("GatherND", x, self.indices((2, depth), min(shape[:depth]))), (2, *shape[depth:])

    def add_scatter_nd(self, x, shape):
        if shape:
            depth = self.random.randint(1, len(shape))
            places = self.indices((1, depth), min(shape[:depth]))
            return self.node("ScatterND", x, places, self.operand((1, *shape[depth:]))), shape

    def add_conv(self, x, shape):
        if len(shape) == 3:
            return self.node("Conv", x, self.floats((2, shape[1], 3)), pads=[1, 1]), (shape[0], 2, shape[2])

    def add_resize(self, x, shape):
        if len(shape) == 4:
            result = (*shape[:2], 2 * shape[2], 3 * shape[3])
            nothing = self.stored(np.zeros(0, np.float32))
            return self.node("Resize", x, nothing, nothing if self.opset < 13 else "", result), result

    def add_gru(self, x, shape):
        if len(shape) == 3:
            weights = self.floats((1, 6, shape[2])), self.floats((1, 6, 2))
            state = self.operand((1, shape[1], 2))
            return self.node("GRU", x, *weights, "", "", state, hidden_size=2), (shape[0], 1, shape[1], 2)
