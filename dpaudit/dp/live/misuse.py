"""Watches what a script does to a DataParallel between its calls: attributes, checkpoints, and whether it is called.

Scripts try one way and fall back on another, so these findings are supposed at first and withdrawn if that happens.
"""

import dis
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from dpaudit.core import frames, taps
from dpaudit.core.session import Session
from dpaudit.core.unwrapping import module_inside
from dpaudit.dp.live.wrapper_attributes import WrapperAttributes
from dpaudit.dp.rules import misuse
from dpaudit.observe.state_loads import StateLoad, observing_state_loads
from dpaudit.report.records import Finding, Location
from dpaudit.report.terminal import finding_text

__tracebackhide__ = True

Wrapper = nn.DataParallel[Any]

_WRAPPER_ATTRIBUTES = {"module", "device_ids", "output_device", "src_device_obj", "dim", "training"}
_WHAT = "the use of a DataParallel"


class WrapperUse:
    """Watches how a script uses its DataParallels, for one report. It holds no reference to a model."""

    def __init__(self, session: Session, model: nn.Module | None = None) -> None:
        """Given a model, it watches only the wrappers of that one."""
        self.session = session
        self._only = None if model is None else weakref.ref(_inner(model))
        self.lifetime = ExitStack()  # ends with `watching`
        self._reads: dict[str, Finding] = {}
        self._refused_loads: list[Finding] = []
        self.assignments = WrapperAttributes(session, self.lifetime)
        self._loads: weakref.WeakKeyDictionary[nn.Module, tuple[str, Finding]] = weakref.WeakKeyDictionary()
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._uncalled: weakref.WeakKeyDictionary[nn.Module, _Bypass] = weakref.WeakKeyDictionary()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Observe the construction of wrappers, their attributes and ``load_state_dict`` inside the block."""
        with self.lifetime as stack:
            stack.enter_context(taps.tap(nn.DataParallel, "__init__", _on_init))
            stack.enter_context(taps.tap(nn.DataParallel, "__getattr__", _on_getattr))
            stack.enter_context(taps.tap(nn.DataParallel, "__setattr__", _on_setattr))
            stack.enter_context(observing_state_loads(_on_load))
            _watching.append(self)
            stack.callback(_watching.remove, self)
            stack.push(self._end)
            yield

    def concerns(self, model: nn.Module, *, or_its_twin: bool = False) -> bool:
        """Return whether a model is watched.

        ``or_its_twin`` also accepts one of the same class and keys, as a checkpoint is usually loaded into a new model.
        """
        if self._only is None or (watched := self._only()) is (other := _inner(model)):
            return True
        return or_its_twin and watched is not None and type(watched) is type(other) and _keys(watched) == _keys(other)

    def _end(self, error_type: object, error: BaseException | None, trace: object) -> None:
        """Settle the provisional findings when the watch ends. An exception that ended it may confirm one."""
        is_cut_short = error is not None and not (isinstance(error, SystemExit) and not error.code)
        for bypass in list(self._uncalled.values()):
            bypass.close(withdraw=is_cut_short)
        with self.session.guarded(_WHAT):
            self.assignments.settle()
            if not is_cut_short:
                self._settle_errors()
            elif isinstance(error, AttributeError) and error.name not in self._reads:  # as from getattr(model, name)
                self.missed(error.obj, error.name, frames.location(frames.error_site(error)))

    def built(self, wrapper: Wrapper) -> None:
        """Start watching whether a new wrapper is bypassed."""
        module = wrapper.module
        if len(wrapper.device_ids) > 1 and module not in self._called and module not in self._uncalled:
            self._uncalled[module] = _Bypass(self.session, wrapper)

    def called(self, module: nn.Module) -> None:
        """Note that a module was called through its wrapper. This runs on every call."""
        self._called.add(module)
        if self._reads or self._refused_loads:
            self._settle_errors()
        if self._loads:
            self._loads.pop(module, None)  # it runs with those weights, so a later load mends nothing
        if self._uncalled and (bypass := self._uncalled.pop(module, None)):
            bypass.close(withdraw=True)

    def missed(self, wrapper: Any, name: str | None, location: Location | None) -> Finding | None:
        """Add and return a provisional finding if the attribute that a wrapper lacks belongs to its module."""
        module = getattr(wrapper, "module", None) if isinstance(wrapper, nn.DataParallel) else None
        if module is None or name is None or not hasattr(module, name):
            return None
        finding = self._reads[name] = misuse.read_on_wrapper(name, type(module).__name__, location)
        self.session.suppose(finding)
        return finding

    def _settle_errors(self) -> None:
        """Lower the provisional errors to info: the script has gone on, so it handled them."""
        errors = [*self._reads.values(), *self._refused_loads]
        self._reads, self._refused_loads = {}, []
        self.session.withdraw(*errors)
        self.session.suppose(*map(misuse.handled, errors))

    def fell_back(self, name: str | None) -> None:
        """Withdraw the finding for an attribute that the script went on to read from ``.module``."""
        if name in self._reads:
            self.session.withdraw(self._reads.pop(name))

    def loaded(self, model: nn.Module, missing: list[str], unexpected: Collection[str], raised: bool) -> list[Finding]:
        """Judge a ``load_state_dict`` by its missing and unexpected keys, and return the findings that are new."""
        inner = _inner(model)
        if pairs := misuse.keys_apart_by_wrapper(missing, unexpected):
            finding = misuse.unloaded(pairs, type(inner).__name__, raised, frames.here())
            self._loads[inner] = misuse.bare(pairs[0][0]), finding
            self._refused_loads += [finding] if raised else []
            return self.session.suppose(finding)
        if not raised and inner in self._loads and self._loads[inner][0] not in map(misuse.bare, missing):
            self.session.withdraw(finding := self._loads.pop(inner)[1])
            self._refused_loads = [other for other in self._refused_loads if other != finding]
        if isinstance(model, nn.DataParallel) and inner in self._uncalled:
            self._uncalled[inner].was_loaded = True
        return []


class _Bypass:
    """Notices, until a wrapper's first call, when the module inside it or a child of that runs without the wrapper."""

    def __init__(self, session: Session, wrapper: Wrapper) -> None:
        module = wrapper.module
        self._session, self._built = session, frames.here()
        self._name, self._devices = type(module).__name__, len(wrapper.device_ids)
        self._findings: list[Finding] = []
        self._wrapper, self.was_loaded = weakref.ref(wrapper), False
        self.parts = weakref.WeakSet([module, *module.children()])
        self._taps = ExitStack()
        weakref.finalize(module, self._taps.close).atexit = False
        for part_class in {type(part) for part in self.parts}:
            self._taps.enter_context(taps.tap(part_class, "__call__", _on_direct_call))
        _bypasses.append(self)
        self._taps.callback(_bypasses.remove, self)

    def ran(self, part: nn.Module) -> None:
        """Add a provisional finding for a direct call. One in training replaces one in evaluation."""
        if self.was_loaded and self._wrapper() is None:  # it was made only to read a checkpoint's keys
            return
        trains = part.training and torch.is_grad_enabled()
        if self._findings and not trains:
            return
        # The line to mend is the one that reaches into the module, not one in its own methods.
        inside = [frame for owner, frame in frames.methods(frames.outwards(), nn.Module) if owner in self.parts]
        frame = frames.user_frame((inside[-1].f_back if inside else None) or sys._getframe())
        location = frames.location((frame.f_code, frame.f_lineno))
        self._session.withdraw(*self._findings)
        self._findings = [misuse.never_called(self._name, self._devices, trains, self._built, location)]
        self._session.suppose(*self._findings)
        if trains:
            self._taps.close()

    def close(self, withdraw: bool) -> None:
        """Stop watching, and withdraw the findings if ``withdraw``."""
        self._taps.close()
        if withdraw:
            self._session.withdraw(*self._findings)


_watching: list[WrapperUse] = []
_bypasses: list[_Bypass] = []


def weights_elsewhere(wrapper: Wrapper) -> Finding | None:
    """Return a finding if a weight is not on ``device_ids[0]``, which DataParallel's forward checks first."""
    index: Any = wrapper.device_ids[0]
    first = getattr(wrapper, "src_device_obj", None) or torch.device(f"cuda:{index}" if type(index) is int else index)
    for name, tensor in chain(wrapper.module.named_parameters(), wrapper.module.named_buffers()):
        if tensor.device != first:
            return misuse.weights_elsewhere(name, str(tensor.device), str(first), frames.here())
    return None


def add_notes(error: BaseException, findings: list[Finding]) -> None:
    """Attach the errors among these findings to an exception as notes. The exception stays the user's own."""
    notes = [f"dpaudit: {finding_text(finding)}" for finding in findings if finding.severity == "error"]
    if notes:
        vars(error)["__notes__"] = list(dict.fromkeys([*getattr(error, "__notes__", ()), *notes[:3]]))


def _inner(model: nn.Module) -> nn.Module:
    return module_inside(model, (nn.DataParallel,))


def _keys(model: nn.Module) -> list[str]:
    """Return the keys of a model's state_dict, without running its hooks."""
    return [name for name, _ in chain(model.named_parameters(), model.named_buffers())]


def _concerned(model: nn.Module, *, or_its_twin: bool = False) -> list[WrapperUse]:
    return [use for use in _watching if use.concerns(model, or_its_twin=or_its_twin)]


def _on_init(run: Any, wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    run(*args, **kwargs)
    for use in _concerned(wrapper) if isinstance(wrapper.module, nn.Module) else ():
        with use.session.guarded(_WHAT):
            use.built(wrapper)


def _on_direct_call(run: Any, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for bypass in [bypass for bypass in _bypasses if part in bypass.parts]:
        bypass.ran(part)
    return run(*args, **kwargs)


def _on_getattr(run: Any, wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (name,) = args
    if name == "module":
        if isinstance(handled := sys.exc_info()[1], AttributeError) and handled.obj is wrapper:
            for use in _watching:
                use.fell_back(handled.name)
        return run(name)
    try:
        return run(name)
    except AttributeError as error:
        # hasattr, getattr and a subclass that passes attributes on come here through a call, and expect to miss.
        frame = frames.caller()
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD") and name[:2] != "__":
            for use in _concerned(wrapper):
                with use.session.guarded(_WHAT):
                    add_notes(error, list(filter(None, [use.missed(wrapper, name, frames.here())])))
        raise


def _on_setattr(run: Any, wrapper: Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    run(*args)
    name = args[0]
    if (
        name in _WRAPPER_ATTRIBUTES
        or name.startswith("_")
        or hasattr(type(wrapper), name)
        or not hasattr(wrapper, "module")
    ):
        return
    if frames.variables(frames.caller()).get("self") is wrapper:
        return  # a subclass may keep what it likes on itself
    for use in _concerned(wrapper):
        with use.session.guarded(_WHAT):
            use.assignments.add(wrapper, name)


def _on_load(load: StateLoad) -> None:
    for use in _concerned(load.module, or_its_twin=True):
        new = []
        with use.session.guarded(_WHAT):
            if load.error is None:
                new = use.loaded(load.module, load.keys.missing_keys, load.keys.unexpected_keys, raised=False)
            else:
                expected = _keys(load.module)
                missing = [key for key in expected if key not in load.state_dict]
                add_notes(load.error, use.loaded(load.module, missing, load.state_dict.keys() - expected, raised=True))
        if load.error is None:
            use.session.announce(new)
