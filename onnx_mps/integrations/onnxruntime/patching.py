"""`patch_onnxruntime`: onnxruntime's own classes, changed in place so that their sessions run on the best device."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any, Self

import onnxruntime

from onnx_mps.integrations.onnxruntime.binding import DeviceBinding
from onnx_mps.integrations.onnxruntime.options import probe_model
from onnx_mps.integrations.onnxruntime.serving import ServedSession, SessionFallbackWarning, warn_of_fallback
from onnx_mps.integrations.onnxruntime.session import provider_of
from onnx_mps.integrations.onnxruntime.values import DeviceValue
from onnx_mps.mps.devices import choose_device, present_devices
from onnx_mps.onnxruntime_internals import (
    CPU,
    CREATE,
    arguments_of,
    classes,
    compiled,
    engine_of,
    missing_names,
    set_engine,
)

_MPS = provider_of("mps")

# The patches in force. The latest chooses the device.
_patches: list[Patch] = []
# What was changed for them: the class, the attribute's name, and what it was.
_replaced: list[tuple[type, str, Any]] = []


class Patch:
    """One patch of onnxruntime that is in force. `undo()` ends it, and so does leaving it as a context manager."""

    def __init__(self, device: str, races: bool) -> None:
        self.device, self.races = device, races

    def undo(self) -> None:
        """End this patch. With the last one undone, new sessions are onnxruntime's. Existing ones stay as they are."""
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

    device: "mps", "cuda" or "cpu", which then runs every session. By default it is the best one present, and a session
        that proves faster on onnxruntime goes back there.
    """
    patch = Patch(choose_device(device).type, races=device is None)
    if not _patches:
        if missing := missing_names(probe_model()):
            warnings.warn(
                f"Sessions stay on onnxruntime {onnxruntime.__version__}, which cannot be patched: it has no "
                f"{missing[0]}. Upgrade onnx-mps, install an older onnxruntime, or use onnx_mps.InferenceSession.",
                SessionFallbackWarning,
                stacklevel=2,
            )
            return patch
        _install()
    _patches.append(patch)
    return patch


def _install() -> None:
    _route_served_sessions()
    values = classes.OrtValue
    for owner, name, replacement in (
        (classes.InferenceSession, CREATE, _serving(getattr(classes.InferenceSession, CREATE))),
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
    """Replace a function in every module that imported it by name, since a compiled one cannot be changed in place."""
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
        (model, options), patch, refusal = arguments_of(session), _patches[-1], None
        if not hasattr(session, "_onnx_mps_refused"):  # `set_providers` comes here again
            try:
                return set_engine(session, ServedSession(model, options, provider_of(patch.device), patch.races))
            except Exception as error:  # whatever went wrong, the program ran on onnxruntime and still can
                refusal, session._onnx_mps_refused = error, True
        create(session, *_without_mps(providers, provider_options), *more, **named)
        if refusal:  # only now: a file that onnxruntime cannot open either deserves its error alone
            warn_of_fallback(model, refusal)

    return create_session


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
        if isinstance(engine_of(session), ServedSession):
            binding.__class__ = DeviceBinding
            DeviceBinding.__init__(binding, engine_of(session))
        else:
            bind(binding, session)

    classes.IOBinding.__init__ = start_binding
    for name in ("run_with_ort_values", "create_ortvalue_from_shape_and_type"):
        setattr(classes.Session, name, _routed(getattr(classes.Session, name)))


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def routed(session: Any, *arguments: Any, **named: Any) -> Any:
        if isinstance(engine_of(session), ServedSession):
            return getattr(engine_of(session), method.__name__)(*arguments, **named)
        return method(session, *arguments, **named)

    return routed
