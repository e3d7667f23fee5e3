"""The private names of torch that this package uses, each with a plain fallback.

A release of torch may drop any of them. The fallback then gives the cautious answer, which costs speed and never
changes a result. To add a name, call `_private` here and test both forms in tests/test_torch_internals.py.
"""

from __future__ import annotations

import contextlib
import operator
import pkgutil
import threading
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

#: The private names that the installed torch lacks.
MISSING: list[str] = []


def _private(name: str, fallback: Any) -> Any:
    """The object at "module:attribute", or `fallback` if it is gone."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return fallback


# ---- what is following the calls ----
# These are asked before every launch, where torch's public wrappers would cost as much as the launch does.
are_transforms_active: Callable[[], bool] = _private("torch._C:_are_functorch_transforms_active", lambda: True)
is_transform_wrapper: Callable[[Tensor], bool] = _private(
    "torch._C:_functorch.is_functorch_wrapped_tensor", lambda tensor: True
)
#: Whether a gradient stands for a batch of them, as under `is_grads_batched` and in a vectorised `jacobian`.
is_batched_gradient: Callable[[Tensor], bool] = _private(
    "torch._C:_functorch.is_legacy_batchedtensor", lambda tensor: True
)
dispatch_mode_count: Callable[[], int] = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
is_jit_tracing: Callable[[], bool] = _private("torch._C:_is_tracing", torch.jit.is_tracing)
has_global_hooks: Callable[[], object] = _private("torch.nn.modules.module:_has_any_global_hook", lambda: True)
#: The tables of the hooks that run before and after every module's call.
global_forward_hooks = [
    _private(f"torch.nn.modules.module:_global_forward_{kind}", {}) for kind in ("pre_hooks", "hooks")
]

is_profiling: Callable[[], bool] = _private("torch._C:_autograd._profiler_enabled", lambda: True)

_has_dual_levels = _private("torch.autograd.forward_ad:_current_level", None) is not None
_graph_task = _private("torch._C:_current_graph_task_id", None)

#: The DistributedDataParallel whose forward pass is running, or None.
running_ddp_module: Callable[[], Any] = _private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", lambda: None
)


def is_forward_ad_active() -> bool:
    """Whether tensors may carry forward-mode derivatives."""
    return not _has_dual_levels or forward_ad._current_level >= 0


def is_in_backward() -> bool:
    """Whether autograd is running this code."""
    if _graph_task is None:
        # Python gives this name to threads that it did not start, as is autograd's thread for the GPU.
        return threading.current_thread().name.startswith("Dummy")
    return _graph_task() != -1


_keeps_graph = _private("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)


def release_saved_tensors(ctx: Any) -> bool:
    """In a Function's `backward`, drop its saved tensors now unless the graph is retained. Tells whether it did."""
    if _keeps_graph() or not hasattr(ctx, "maybe_clear_saved_tensors"):
        return False
    ctx.maybe_clear_saved_tensors()
    return True


#: A context in which operators skip autograd's bookkeeping, which is a good part of what a small call costs the host.
#: A view that is made in it does not share its base's version.
below_autograd: Any = _private("torch._C:_AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)

# ---- layers ----
#: What `isinstance` takes to recognise every BatchNorm, such as timm's. The fallback knows torch's own.
BATCH_NORMS: Any = _private(
    "torch.nn.modules.batchnorm:_BatchNorm", (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
)

# ---- tensors ----
_has_versions = _private("torch:Tensor._version", None) is not None


def version_of(tensor: Tensor) -> object:
    """A value that changes whenever the tensor is edited in place. Inference tensors have none, and raise."""
    return tensor._version if _has_versions else object()


_tensor_guards = _private("torch._C:_dynamo.guards.TensorGuards", None)


def likeness_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """A fast check that its arguments have the class, dtype, device, shape, strides and `requires_grad` of these.

    It may say no to tensors that do, as it does once autocast is switched.
    """
    if _tensor_guards is None:
        return lambda *others: False
    # torch's check says no to a tensor that is given twice, as tied weights are. So it is shown each one once.
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    check = _tensor_guards(
        *map(tensors.__getitem__, places.values()), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    if len(places) == len(tensors):
        return check
    distinct, twins = list(places.values()), [places[id(tensor)] for tensor in tensors]

    def check_distinct(*others: Tensor) -> bool:
        are_tied_alike = all(map(operator.is_, others, map(others.__getitem__, twins)))
        return are_tied_alike and check(*map(others.__getitem__, distinct))

    return check_distinct


#: The wrapper subclass of Tensor with these sizes and no memory, or None.
make_wrapper_subclass: Any = _private("torch:Tensor._make_wrapper_subclass", None)

#: The product of two matrices of bytes in int32, or None.
int_mm: Callable[[Tensor, Tensor], Tensor] | None = _private("torch:_int_mm", None)

#: The `__torch_function__` of a subclass of Tensor whose results are plain tensors.
plain_torch_function: Any = _private("torch._C:_disabled_torch_function_impl", torch.nn.Parameter.__torch_function__)


def conditions_of_trace(size: Any) -> list[Any]:
    """What a trace has assumed of its sizes, as sympy expressions. `size` is the node of one of its SymInts."""
    known = getattr(size, "shape_env", None)
    deferred = [each for group in getattr(known, "deferred_runtime_asserts", {}).values() for each in group]
    return [condition.expr for condition in (*getattr(known, "guards", ()), *deferred)]


_recurrent_kernels = [_private(f"torch:ops.aten.{name}.input._dispatch_cache", {}) for name in ("lstm", "gru")]
_loop_constants = _private("torch._higher_order_ops.while_loop:while_loop.__code__.co_consts", ())
_forget_compiled: Callable[[CodeType], None] = _private("torch._C:_dynamo.eval_frame.reset_code", lambda code: None)


def forget_recurrent_traces() -> None:
    """Make torch's exporter trace an LSTM or a GRU afresh, or an earlier export's fixed length would fix this one's.

    For open sizes it swaps in a `while_loop`, but leaves the last export's choice in the operator's cache. And dynamo
    keeps that loop compiled, with a guard on the length (torch 2.16). `torch.compiler.reset` would drop the user's own
    compiled code too.
    """
    for cache in _recurrent_kernels:
        cache.clear()
    for constant in _loop_constants:
        if isinstance(constant, CodeType):  # an inner function, of which one is compiled
            _forget_compiled(constant)


# ---- nested results ----
def _tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        mapped = {key: _tree_map(function, value) for key, value in tree.items()}
        return mapped if type(tree) is dict else type(tree)(**mapped)
    if isinstance(tree, list | tuple):
        items = [_tree_map(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def _tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _tree_map(leaves.append, tree)
    return leaves


#: torch's walks over nested containers. The fallback knows tuples, lists and dictionaries.
pytree: Any = _private(
    "torch.utils._pytree:",
    SimpleNamespace(
        tree_map=_tree_map,
        tree_leaves=_tree_leaves,
        tree_map_only=lambda kind, function, tree: _tree_map(lambda x: function(x) if isinstance(x, kind) else x, tree),
    ),
)
