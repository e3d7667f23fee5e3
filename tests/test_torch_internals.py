"""Each private name of torch means what we take it to mean, and its fallback gives the same or the cautious answer."""

import io
import pkgutil
import runpy
from collections import namedtuple
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from onnx_mps import OnnxMpsError, torch_internals
from onnx_mps.nn.layers import read_only


@pytest.fixture(scope="module")
def fallbacks():
    """The module as it would be if torch had dropped every name."""
    with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
        return SimpleNamespace(**runpy.run_path(torch_internals.__file__))


@pytest.fixture(params=["private", "fallback"])
def internals(request, fallbacks):
    return torch_internals if request.param == "private" else fallbacks


def test_the_installed_torch_has_every_name(fallbacks):
    assert torch_internals.MISSING == []
    assert fallbacks.MISSING


def test_nothing_follows_a_plain_call():
    assert not torch_internals.are_transforms_active()
    assert not torch_internals.is_transform_wrapper(torch.ones(1))
    assert not torch_internals.is_batched_gradient(torch.ones(1))
    assert not torch_internals.dispatch_mode_count()
    assert not torch_internals.is_jit_tracing()
    assert not torch_internals.has_global_hooks()
    assert not torch_internals.is_forward_ad_active()
    assert torch_internals.running_ddp_module() is None


def test_global_forward_hooks_are_seen():
    assert not any(torch_internals.global_forward_hooks)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(torch_internals.global_forward_hooks)


def test_the_conditions_of_a_trace_are_found():
    class Odd(nn.Module):
        def forward(self, x):
            return -x if x.shape[0] == 11 else x

    program = torch.export.export(Odd(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    size = next(iter(program.graph.nodes)).meta["val"].shape[0].node
    assert any("11" in str(condition) for condition in torch_internals.conditions_of_trace(size))
    assert torch_internals.conditions_of_trace(None) == []


def test_transforms_are_seen(internals):
    seen = []
    torch.vmap(lambda x: seen.extend([internals.are_transforms_active(), internals.is_transform_wrapper(x)]) or x)(
        torch.ones(2)
    )
    assert seen == [True, True]
    with forward_ad.dual_level():
        assert internals.is_forward_ad_active()


def test_modes_and_global_hooks_are_seen(internals):
    with FlopCounterMode(display=False):
        assert internals.dispatch_mode_count()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert internals.has_global_hooks()


@pytest.mark.filterwarnings("ignore")
def test_the_tracer_is_seen(internals):
    seen = []
    module = nn.ReLU()
    module.register_forward_hook(lambda *_: seen.append(internals.is_jit_tracing()))
    torch.onnx.export(module, (torch.ones(1),), io.BytesIO(), dynamo=False)
    assert seen == [True]


def test_the_backward_pass_on_the_accelerator_is_seen(internals, accelerator):
    x, seen = torch.ones(2, device=accelerator, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: seen.append(internals.is_in_backward()))
    y.sum().backward()
    assert seen == [True]
    assert not internals.is_in_backward()


def test_an_edit_changes_the_version(internals):
    x = torch.ones(2)
    assert torch_internals.version_of(x) == torch_internals.version_of(x)
    before = internals.version_of(x)
    x[0] = 2
    assert internals.version_of(x) != before


def test_tensors_of_another_kind_are_told_apart(internals):
    x = nn.Parameter(torch.ones(2, 3))
    check = internals.likeness_check([x])
    assert check(nn.Parameter(torch.zeros(2, 3))) is (internals is torch_internals)
    others = [x.data[:1], x.data.double(), torch.ones(3, 2).T, x.data.to("meta")]
    assert not any(map(check, [*map(nn.Parameter, others), nn.Parameter(x.data, False), x * 1, None]))


def test_tied_tensors_are_checked_in_each_of_their_places(internals):
    a, b = torch.ones(2), torch.ones(3)
    check = internals.likeness_check([a, b, a])
    assert check(a, b, a) is (internals is torch_internals)
    assert not check(a, b, b) and not check(b, b, a) and not check(b, a, b)


def test_operators_give_the_same_below_autograd(internals):
    x = torch.arange(6.0)
    with internals.below_autograd():
        y = x.view(2, 3).T @ x[:2]
    assert y.tolist() == [3, 4, 5] and y.requires_grad_().sum().grad_fn


def test_the_profiler_is_seen(internals):
    assert not torch_internals.is_profiling()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert internals.is_profiling()


def test_saved_tensors_are_released_unless_the_graph_is_retained(internals):
    released = []

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, upstream):
            released.append(internals.release_saved_tensors(ctx))
            return upstream * 2

    y = Saving.apply(torch.ones((), requires_grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert released == [False, internals is torch_internals]


def test_a_wrapper_subclass_has_sizes_and_no_memory(fallbacks):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    assert torch_internals.make_wrapper_subclass(Wrapper, (2**20, 2**20)).shape == (2**20, 2**20)
    assert fallbacks.make_wrapper_subclass is None


def test_the_integer_product(fallbacks):
    a = torch.arange(6, dtype=torch.int8).view(2, 3)
    assert torch.equal(torch_internals.int_mm(a, a.T.contiguous()), a.int() @ a.int().T)
    assert fallbacks.int_mm is None


def test_a_subclass_gives_plain_tensors(internals):
    class Marked(torch.Tensor):
        __torch_function__ = internals.plain_torch_function

    assert type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor


def test_a_read_only_weight_needs_no_wrapper_subclass(monkeypatch):
    monkeypatch.setattr(read_only, "make_wrapper_subclass", None)
    values = torch.arange(6.0).view(2, 3)
    weight = read_only.ReadOnlyTensor(lambda: values, (2, 3), values.dtype, values.device)
    assert weight.shape == (2, 3) and torch.equal(weight * 2, values * 2)
    with pytest.raises(OnnxMpsError, match="cannot be changed"):
        weight.add_(1)


def test_batch_norms_are_recognised(internals):
    assert all(
        isinstance(kind(2), internals.BATCH_NORMS) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm)
    )
    assert not isinstance(nn.InstanceNorm2d(2), internals.BATCH_NORMS)


def test_the_kernels_of_recurrent_layers_are_forgotten(internals):
    cache = torch.ops.aten.gru.input._dispatch_cache
    cache["stale"] = None
    internals.forget_recurrent_traces()
    assert (cache.pop("stale", "gone") == "gone") == (internals is torch_internals)


def test_nested_containers(internals):
    pair = namedtuple("Pair", "a b")
    tree = {"x": [1, "a"], "y": pair(2, (3,))}
    assert internals.pytree.tree_leaves(tree) == [1, "a", 2, 3]
    assert internals.pytree.tree_map(str, tree)["y"].b == ("3",)
    assert internals.pytree.tree_map_only(int, lambda n: -n, tree) == {"x": [-1, "a"], "y": pair(-2, (-3,))}


def test_a_module_keeps_its_parts_where_we_read_them():
    """Every library that extends nn.Module relies on these, so they have no fallback."""
    tables = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    assert {*tables, "_backward_pre_hooks", "_non_persistent_buffers_set"} <= vars(nn.Module()).keys()
    assert nn.Module()._compiled_call_impl is None
