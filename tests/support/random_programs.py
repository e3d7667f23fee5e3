"""Random PyTorch programs over tensors of many shapes, for comparing compiled code with the plain path.

The batch and the number of tokens change from call to call. A program is drawn on examples in which they are `BATCH`
and `TOKENS`, two primes that no fixed size is a multiple of, so a size shows by itself whether it changes.
"""

import io
import math

import torch
import torch.nn.functional as F
from torch import nn

BATCH, TOKENS = 7, 11
_FIXED_SIZES = (1, 2, 3, 4, 6, 8, 40)
_LARGEST = 40_000


def _is_fixed(size):
    return size % BATCH != 0 and size % TOKENS != 0


class Call(nn.Module):
    """A function of some earlier values, after the layers or weights that it holds."""

    def __init__(self, function, *held):
        super().__init__()
        self.function, self.count = function, len(held)
        for index, each in enumerate(held):
            setattr(self, f"held{index}", each)

    def forward(self, *values):
        return self.function(*(getattr(self, f"held{index}") for index in range(self.count)), *values)


# Each kind of step takes a generator and two examples. It gives a `Call` of two such values, or None if it cannot.


def _broadcasts(x, y):
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))


def _axes(rng, x):
    return sorted(rng.sample(range(x.dim()), rng.randint(1, x.dim())))


def unary(rng, x, y):
    function = rng.choice([torch.sin, torch.tanh, F.silu, F.gelu, torch.neg, lambda x: (x * x + 1).sqrt()])
    return Call(lambda x, y: function(x))


def binary(rng, x, y):
    functions = [torch.add, torch.sub, lambda x, y: x * y.sigmoid(), lambda x, y: x / (y * y + 1)]
    return Call(rng.choice(functions)) if _broadcasts(x, y) else None


def chosen(rng, x, y):
    functions = [lambda x, y: torch.where(x > 0.123, x, y), lambda x, y: (x > 0.123) * y + x.clamp(-0.456, 0.789)]
    return Call(rng.choice(functions)) if _broadcasts(x, y) else None


def without_rule(rng, x, y):
    """The compiler leaves these to torch, so a segment ends there if they need a gradient."""
    axis = rng.randrange(x.dim())
    return Call(rng.choice([lambda x, y: x.cumsum(axis).cos(), lambda x, y: x.flip(axis)]))


def attended(rng, x, y):
    if not (x.dim() == y.dim() == 3 and len(x) == len(y) and x.shape[2] == y.shape[2] and _is_fixed(x.shape[2])):
        return None
    width, masks = x.shape[2], rng.choice(["none", "keys", "causal", "learned"])

    def attend(query, key, value, x, y):
        pairs = (query, x), (key, y), (value, y)
        q, k, v = (layer(each).reshape(*each.shape[:2], 2, 4).transpose(1, 2) for layer, each in pairs)
        scores = q @ k.transpose(2, 3) / 2
        if masks == "keys":
            scores = scores + (y[:, None, None, :, 0] > 0.5) * -1e4
        elif masks == "causal":
            scores = scores.masked_fill(torch.arange(y.shape[1]) > torch.arange(x.shape[1])[:, None], -math.inf)
        elif masks == "learned":
            scores = scores + x[:, None, :, :1] * y[:, None, None, :, 0]
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    return Call(attend, *(nn.Linear(width, 8) for _ in range(3)))


def weighted(rng, x, y):
    shape = [size if _is_fixed(size) and rng.random() < 0.6 else 1 for size in x.shape[rng.randrange(x.dim()) :]]
    shape[-1] = rng.choice(_FIXED_SIZES) if x.shape[-1] == 1 else shape[-1]
    function = rng.choice([torch.add, torch.mul])
    return Call(lambda weight, x, y: function(x, weight), nn.Parameter(torch.ones(shape)))


def reduced(rng, x, y):
    axes = rng.choice([[x.dim() - 1], _axes(rng, x)])
    keeps = len(axes) == x.dim() or rng.random() < 0.7
    function = rng.choice([torch.mean, torch.mean, lambda x, *axes: x.sum(*axes) / 9])
    return Call(lambda x, y: function(x, axes, keeps))


def centered(rng, x, y):
    axes = _axes(rng, y)
    return Call(lambda x, y: x - y.mean(axes, keepdim=True)) if _broadcasts(x, y.mean(axes, keepdim=True)) else None


def softmax(rng, x, y):
    axis = rng.choice([-1, rng.randrange(x.dim())])
    return Call(lambda x, y: x.softmax(axis))


def permuted(rng, x, y):
    order = rng.sample(range(x.dim()), x.dim())
    return Call(lambda x, y: x.permute(order))


def flattened(rng, x, y):
    axis = rng.randrange(x.dim())
    return Call(lambda x, y: x.flatten(axis, axis + 1)) if axis + 1 < x.dim() else None


def unflattened(rng, x, y):
    axis, part = rng.randrange(x.dim()), rng.choice([1, 2, 3, 4])
    if x.dim() > 3 or x.shape[axis] % part:
        return None
    return Call(lambda x, y: x.reshape(*x.shape[:axis], part, -1, *x.shape[axis + 1 :]))


def sliced(rng, x, y):
    axis = rng.randrange(x.dim())
    size = x.shape[axis]
    start = rng.randrange(size)
    cut = slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2]))
    cuts = [cut] if _is_fixed(size) and _is_fixed(len(range(size)[cut])) else []
    cut = rng.choice([slice(0, 1), slice(-1, None), *[0] * (x.dim() > 1), *cuts * 3])
    return Call(lambda x, y: x[(*[slice(None)] * axis, cut)])


def picked(rng, x, y):
    axis, count = rng.randrange(x.dim()), rng.choice(_FIXED_SIZES[:4])
    if not _is_fixed(size := x.shape[axis]):
        return None
    places = torch.tensor(rng.choices(range(size), k=count))

    def elements(x, y):
        sizes = [count if each == axis else x.shape[each] for each in range(x.dim())]
        return x.gather(axis, places.reshape(-1, *[1] * (x.dim() - 1 - axis)).expand(sizes))

    return Call(rng.choice([elements, lambda x, y: x.index_select(axis, places)]))


def repeated(rng, x, y):
    counts, axis = [rng.choice([1, 1, 2, 3]) for _ in x.shape], rng.randrange(x.dim())
    return Call(lambda x, y: x.repeat(counts) / (x.shape[axis] * 3) ** 0.5)


def joined(rng, x, y):
    axis = rng.randrange(x.dim())
    others = [(a, b) for index, (a, b) in enumerate(zip(x.shape, y.shape)) if index != axis]
    if x.dim() != y.dim() or any(a != b for a, b in others):
        return None
    sizes = x.shape[axis], y.shape[axis]
    is_clear = sizes[0] == sizes[1] or all(map(_is_fixed, (*sizes, sum(sizes))))
    return Call(lambda x, y: torch.cat([x, y], axis)) if is_clear else None


def padded(rng, x, y):
    pads = rng.randrange(3), rng.randrange(3)
    return Call(lambda x, y: F.pad(x, pads)) if _is_fixed(x.shape[-1]) and _is_fixed(x.shape[-1] + sum(pads)) else None


def expanded(rng, x, y):
    fits = x.dim() <= y.dim() and all(a in (1, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))
    return Call(lambda x, y: x.expand_as(y)) if fits else None


def multiplied(rng, x, y):
    fits = x.dim() == y.dim() > 1 and (x.shape[:-2], x.shape[-1]) == (y.shape[:-2], y.shape[-1])
    return Call(lambda x, y: (x @ y.transpose(-1, -2) / 4).tanh()) if fits else None


def over_features(rng, x, y):
    if not _is_fixed(size := x.shape[-1]) or x.dim() < 2:
        return None
    layers = [nn.Linear(size, rng.choice(_FIXED_SIZES), bias=rng.random() < 0.7) for _ in range(2)]
    return Call(lambda layer, x, y: layer(x), rng.choice([*layers, nn.LayerNorm(size, eps=0.1)]))


def over_channels(rng, x, y):
    if x.dim() not in (3, 4) or not _is_fixed(channels := x.shape[1]):
        return None
    conv, norm = (nn.Conv1d, nn.BatchNorm1d) if x.dim() == 3 else (nn.Conv2d, nn.BatchNorm2d)
    layers = [
        conv(channels, rng.choice(_FIXED_SIZES), 1),
        conv(channels, channels, 3, padding=1, groups=channels),
        nn.GroupNorm(math.gcd(channels, 2), channels, eps=0.1),
        *[norm(channels, eps=0.1)] * (2 if x.numel() > channels else 0),
    ]
    return Call(lambda layer, x, y: layer(x), rng.choice(layers))


KINDS = [
    *[unary, binary, binary, binary, weighted, reduced, reduced, centered, softmax, permuted, flattened, unflattened],
    *[sliced, joined, padded, expanded, multiplied, over_features, over_channels, chosen, without_rule, attended],
    *[picked, repeated],
]


class Program(nn.Module):
    """Steps that each read two earlier values. It gives all the values that no step reads."""

    def __init__(self, rng, length):
        super().__init__()
        self.widths = [rng.choice(_FIXED_SIZES) for _ in range(2)]
        self.steps, self.operands, values = nn.ModuleList(), [], self.inputs(BATCH, TOKENS)
        while len(self.steps) < length:
            kind, first = rng.choice(KINDS), rng.choice([len(values) - 1] * 2 + [rng.randrange(len(values))])
            for second in rng.sample(range(len(values)), len(values)):
                step = kind(rng, values[first], values[second])
                if step and (result := step.eval()(values[first], values[second])).numel() <= _LARGEST:
                    self.steps.append(step)
                    self.operands.append((first, second))
                    values.append(result)
                    break
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def inputs(self, batch, tokens):
        return [torch.randn(batch, tokens, width) for width in self.widths]

    def forward(self, a, b):
        values = [a, b]
        for step, (first, second) in zip(self.steps, self.operands):
            values.append(step(values[first], values[second]))
        read = {first for first, _ in self.operands}
        return [value for index, value in enumerate(values) if index > 1 and index not in read] + [a + b.mean()]

    def exported(self):
        axes = {name: {0: "batch", 1: "tokens"} for name in "ab"}
        options = {"input_names": list(axes), "dynamic_axes": axes, "do_constant_folding": False, "opset_version": 17}
        torch.onnx.export(self.eval(), tuple(self.inputs(BATCH, TOKENS)), file := io.BytesIO(), dynamo=False, **options)
        return file.getvalue()
