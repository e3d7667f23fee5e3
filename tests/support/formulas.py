"""Graphs written as formulas, and the check that a rewrite keeps their meaning."""

import re

import numpy as np
import onnx
import onnx.parser
import torch

import onnx_mps
from onnx_mps.analysis.roles import assign_roles
from onnx_mps.api import read_graph
from onnx_mps.lowering.options import Options
from onnx_mps.passes.pipeline import run_passes
from tests.support.graphs import assert_same, make_model, run_onnxruntime


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(text, feeds, stored=None, outputs=("y",), opset=20):
    """`text` is in ONNX's own syntax, where in addition calls may nest and numbers may be operands."""
    stored, lines = dict(stored or {}), []
    dtype = next(array.dtype for array in feeds.values() if array.dtype.kind == "f")

    def literal(match):
        name = f"c{len(stored)}"
        stored[name] = np.array(eval(match[0]), np.int64) if match[0][0] == "[" else np.array(float(match[0]), dtype)
        return name

    def call(match):
        operands = re.sub(r"\[[^]]*]|(?<![\w.])-?(inf|\d[\d.]*(e[-+]?\d+)?)", literal, match[2])
        lines.append(f"t{len(lines)} = {match[1]}({operands})")
        return f"t{len(lines) - 1}"

    for statement in filter(str.strip, re.split(r"[;\n]", text)):
        name, formula = statement.split("=", 1)
        while "(" in formula:
            formula = re.sub(r"([\w.]+(?:<[^>]*>)?)\(([^()]*)\)", call, formula)
        lines[-1] = f"{name.strip()} ={lines[-1].split('=', 1)[1]}"
    return make_model([onnx.parser.parse_node(line) for line in lines], feeds, outputs, stored, opset)


def operators(model, optimize=True, trainable=True):
    """Those that are left after the passes, apart from shape arithmetic."""
    _, graph = read_graph(model, None, Options())
    assign_roles(graph)
    run_passes(graph, optimize=optimize, trainable=trainable)
    return [node.op for node in graph.walk() if node.output.facts.contents is None]


def assert_equivalent(model, feeds, device, rtol=1e-4, atol=1e-5, **options):
    """To onnxruntime, with and without gradients being recorded."""
    module, expected = onnx_mps.load(model, **options).to(device), run_onnxruntime(model, feeds)
    assert_same(module.run_numpy(feeds), expected, rtol, atol)
    results = module(**feeds)
    results = [results] if isinstance(results, torch.Tensor) else results
    assert_same([result.detach().cpu().numpy() for result in results], expected, rtol, atol)
    return module


def gradients(model, feeds, device, **options):
    """Of a fixed random loss, for the float inputs and the parameters."""
    module = onnx_mps.load(model, **options).to(device)
    inputs = {name: torch.tensor(x).to(device).requires_grad_(x.dtype.kind == "f") for name, x in feeds.items()}
    y = module(**inputs)
    (y * torch.from_numpy(random(*y.shape, seed=9)).to(device)).sum().backward()
    leaves = inputs | dict(module.named_parameters())
    return {name: leaf.grad.cpu() for name, leaf in leaves.items() if leaf.grad is not None}


def assert_same_gradients(model, feeds, device):
    fused, plain = gradients(model, feeds, device), gradients(model, feeds, "cpu", optimize=False)
    torch.testing.assert_close(fused, plain, rtol=1e-3, atol=1e-4)
