"""`patch_onnxruntime`: onnxruntime's own classes, changed in place so that their sessions run on the best device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any, Self

import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection as classes

from onnx_mps.errors import OnnxMpsError
from onnx_mps.integrations.onnxruntime.binding import DeviceBinding
from onnx_mps.integrations.onnxruntime.real import CPU, compiled
from onnx_mps.integrations.onnxruntime.serving import ServedSession, warn_of_fallback
from onnx_mps.integrations.onnxruntime.session import provider_of
from onnx_mps.integrations.onnxruntime.values import DeviceValue
from onnx_mps.mps.devices import choose_device, present_devices

# The private method in which `InferenceSession` builds its compiled session.
_CREATE = "_create_inference_session"
_MPS = provider_of("mps")

# The patches in force. The latest chooses the device.
_patches: list[Patch] = []
# What was changed for them: the class, the attribute's name, and what it was.
_replaced: list[tuple[type, str, Any]] = []


class Patch:
    """What `patch_onnxruntime` returns. `undo()` ends it, and so does leaving it as a context manager."""

    def __init__(self, device: str) -> None:
        self.device = device

    def undo(self) -> None:
        """New sessions are onnxruntime's again, once every patch is undone. Existing ones stay where they are."""
        if self in _patches:
            _patches.remove(self)
            if not _patches:
                _uninstall()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_onnxruntime(device: str | None = None) -> Patch:
    """Make every new `onnxruntime.InferenceSession` run on the best device, whichever provider it asks for.

    It does not matter what has been imported before. A model or option that cannot be served stays on onnxruntime,
    with a `SessionFallbackWarning` that says why.

    device: "mps", "cuda" or "cpu"; by default the best one present.
    """
    if not hasattr(classes.InferenceSession, _CREATE):
        raise OnnxMpsError(
            f"onnxruntime {onnxruntime.__version__} cannot be patched: its InferenceSession has no {_CREATE}. "
            "Upgrade onnx-mps, install an older onnxruntime, or use onnx_mps.InferenceSession."
        )
    patch = Patch(choose_device(device).type)
    if not _patches:
        _install()
    _patches.append(patch)
    return patch


def _install() -> None:
    _route_served_sessions()
    values = classes.OrtValue
    for owner, name, replacement in (
        (classes.InferenceSession, _CREATE, _serving(getattr(classes.InferenceSession, _CREATE))),
        (values, "ortvalue_from_numpy", _from_numpy(values.ortvalue_from_numpy)),
        (values, "ortvalue_from_shape_and_type", _from_shape(values.ortvalue_from_shape_and_type)),
    ):
        _replaced.append((owner, name, vars(owner)[name]))
        setattr(owner, name, replacement)
    for listing in (_available_providers, _all_providers):
        _rebind(listing.__wrapped__, listing)


def _uninstall() -> None:
    while _replaced:
        setattr(*_replaced.pop())
    for listing in (_available_providers, _all_providers):
        _rebind(listing, listing.__wrapped__)


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """A compiled function cannot be changed in place, so every module that imported it by name gets the new one."""
    for name, module in list(sys.modules.items()):
        is_internal = name.startswith("onnxruntime.capi")
        # Past `__getattribute__`, through which a lazily imported module would load itself.
        members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if not is_internal and members.get(old.__name__) is old:
            members[old.__name__] = new


@wraps(compiled.get_available_providers)
def _available_providers() -> list[str]:
    has_mps = bool(_patches) and "mps" in present_devices()
    return [_MPS] * has_mps + compiled.get_available_providers()


@wraps(compiled.get_all_providers)
def _all_providers() -> list[str]:
    return [_MPS] * bool(_patches) + compiled.get_all_providers()


def _serving(create: Callable[..., None]) -> Callable[..., None]:
    @wraps(create)
    def create_session(session: Any, providers: Any, provider_options: Any, *more: Any, **named: Any) -> None:
        model, refusal = session._model_path or session._model_bytes, None
        if not hasattr(session, "_onnx_mps_refused"):  # `set_providers` comes here again
            try:
                return _attach(session, ServedSession(model, session._sess_options, provider_of(_patches[-1].device)))
            except Exception as error:  # whatever went wrong, the program ran on onnxruntime and still can
                refusal, session._onnx_mps_refused = error, True
        create(session, *_without_mps(providers, provider_options), *more, **named)
        if refusal:  # only now: a file that onnxruntime cannot open either deserves its error alone
            warn_of_fallback(model, refusal)

    return create_session


def _attach(session: Any, served: ServedSession) -> None:
    """Fill in what onnxruntime's getters return."""
    session._sess = served
    session._sess_options = served.get_session_options()
    session._inputs_meta, session._outputs_meta = served.get_inputs(), served.get_outputs()
    session._overridable_initializers = served.get_overridable_initializers()
    session._model_meta = served.get_modelmeta()
    session._providers, session._provider_options = served.providers, served.provider_options
    session._input_meminfos, session._output_meminfos, session._input_epdevices = [], [], []


def _without_mps(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> tuple[Any, Any]:
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    if providers is None or _MPS not in names:
        return providers, options
    kept = [index for index, name in enumerate(names) if name != _MPS]
    if not kept:
        return [CPU], None
    return [providers[index] for index in kept], options and [options[index] for index in kept]


def _from_numpy(original: Callable[..., Any]) -> Any:
    def from_numpy(array: Any, /, device_type: str = "cpu", *more: Any, **named: Any) -> Any:
        if device_type == "mps":
            return DeviceValue.of_array(array, device_type)
        return original(array, device_type, *more, **named)

    return staticmethod(from_numpy)


def _from_shape(original: Callable[..., Any]) -> Any:
    def from_shape(shape: Sequence[int], element_type: Any, device_type: str = "cpu", *more: Any, **named: Any) -> Any:
        if device_type == "mps":
            return DeviceValue.zeros(shape, element_type, device_type)
        return original(shape, element_type, device_type, *more, **named)

    return staticmethod(from_shape)


@cache
def _route_served_sessions() -> None:
    """A few of onnxruntime's methods insist on a compiled session, so ours are led past them.

    This is never undone, because a session outlives the patch that made it. Other sessions do not notice.
    """
    bind = classes.IOBinding.__init__

    @wraps(bind)
    def start_binding(binding: Any, session: Any) -> None:
        if isinstance(session._sess, ServedSession):
            binding.__class__ = DeviceBinding
            DeviceBinding.__init__(binding, session._sess)
        else:
            bind(binding, session)

    classes.IOBinding.__init__ = start_binding
    for name in ("run_with_ort_values", "create_ortvalue_from_shape_and_type"):
        setattr(classes.Session, name, _routed(getattr(classes.Session, name)))


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def routed(session: Any, *arguments: Any, **named: Any) -> Any:
        if isinstance(session._sess, ServedSession):
            return getattr(session._sess, method.__name__)(*arguments, **named)
        return method(session, *arguments, **named)

    return routed
