"""Lets torch's exporter build its tables once. It builds them for every export, which is half of a small one's time."""

import contextlib
import copy
import functools


def install():
    """These are private names. On a release that lacks them, the tests only take longer."""
    with contextlib.suppress(ImportError, AttributeError):
        from torch._export import utils

        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)

    with contextlib.suppress(ImportError, AttributeError):
        from onnxscript._framework_apis import torch_2_11 as apis
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        apis.get_torchlib_ops = functools.cache(apis.get_torchlib_ops)
        built = functools.cache(ONNXRegistry.from_torchlib)

        def from_torchlib(*args, **kwargs):
            registry = copy.copy(built(*args, **kwargs))  # an export may add translations of its own
            registry.functions = {target: list(functions) for target, functions in registry.functions.items()}
            return registry

        ONNXRegistry.from_torchlib = staticmethod(from_torchlib)
