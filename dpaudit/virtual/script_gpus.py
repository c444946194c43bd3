"""Virtual GPUs for a whole script. They reach its threads and forks, and raise as CUDA does, with a finding."""

import copy
import functools
import inspect
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import get_worker_info

from dpaudit.core import frames
from dpaudit.core.environment import VISIBLE
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Shared, patched
from dpaudit.core.storage_tags import tag_carrier
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.trees import tensors_in
from dpaudit.report.records import Finding, NotChecked
from dpaudit.virtual import cuda_process, gpu_only, refusals, rules, shortcuts, tracebacks, turns
from dpaudit.virtual.gpus import VirtualGpus, patches_for
from dpaudit.virtual.machine import EmulatedCall, Machine, active, this_thread
from dpaudit.virtual.operators import getter
from dpaudit.virtual.tags import DeviceTag, set_tag, tag_untagged

__tracebackhide__ = True

_FORKED = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the 'spawn' start "
    "method"
)
_GPU_NAME = re.compile(r"\s*(\d|GPU-|MIG-)")  # CUDA reads the list up to the first entry that is none
_GRAD = getter("grad")
_GUESSED = DeviceTag(0, certain=False)


@dataclass
class _Process:
    """The state that all the threads of a script share."""

    inherited: str | None  # the value of CUDA_VISIBLE_DEVICES that is about the real GPUs
    made: int = 0  # the number of virtual GPUs, some of which the script may hide
    count_at_init: int | None = None  # how many GPUs it saw when it first had a tensor on one
    is_bad_fork: bool = False  # it was forked after that
    threads: dict[int, dict[str, Any]] = field(default_factory=dict)  # the state of each that the script started
    cleanup: ExitStack = field(default_factory=ExitStack)  # undone when the script ends


class ScriptGpus(VirtualGpus):
    """Strict virtual GPUs, as ``dpaudit run`` and ``watch(gpus=...)`` use them. Each thread has a shallow copy."""

    is_strict = True

    def __init__(self, count: int, recorder: refusals.Recorder, inherited: str | None) -> None:
        """Make ``count`` GPUs. ``inherited`` is the value of CUDA_VISIBLE_DEVICES before the script started."""
        self.recorder = recorder
        self.process = _Process(inherited)
        super().__init__(count, cuda_process.backing_device())

    @property
    def count(self) -> int:
        """The number of GPUs that the script sees.

        It may hide some with CUDA_VISIBLE_DEVICES until it has initialized CUDA. Which ones it names does not matter.
        """
        process = self.process
        if process.count_at_init is not None:
            return process.count_at_init
        if (visible := os.environ.get(VISIBLE)) is None or visible == process.inherited:
            return process.made
        named = len(list(itertools.takewhile(_GPU_NAME.match, visible.split(","))))
        if named < process.made and "LOCAL_RANK" not in os.environ:
            what = f"{process.made - named} of the {process.made} virtual GPUs"
            self.recorder.note(NotChecked(what, f"the script sets {VISIBLE}={visible!r}"))
        return min(named, process.made)

    @count.setter
    def count(self, made: int) -> None:
        self.process.made = made

    def start_thread(self) -> None:
        super().start_thread()
        self.in_replica = False
        self.refusals = refusals.Refusals(self.recorder)

    def index_of(self, device: Any) -> int | None:
        index = super().index_of(device)
        if index is not None and device is not None and index >= self.count:
            self._refuse_missing(index)
        return index

    def _refuse_missing(self, index: int) -> None:
        count, made = self.count, self.process.made
        problem = f"CUDA error: invalid device ordinal: cuda:{index} was asked for, and the process sees {count} GPUs"
        error = RuntimeError(problem if count else "No CUDA GPUs are available")
        is_hidden = count < made or os.environ.get(VISIBLE) != self.process.inherited
        self.reject(error, rules.no_such_gpu(index, count, made, os.environ.get(VISIBLE) if is_hidden else None))

    def default_tag(self, tensor: torch.Tensor) -> DeviceTag:
        if self.on_cpu and not self.in_backward and not tensor.is_meta:
            if self.default_type_is_cuda:  # torch.Tensor(...) made it, unless it is older
                tag_untagged([tensor], tag := DeviceTag(self.current, certain=False))
                return tag
            # Computed out of sight, by an extension. Most other untagged tensors are older than the GPUs.
            if tensor.grad_fn is not None and private_tensors.base_of(tensor) is None:
                return _GUESSED
        return super().default_tag(tensor)

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        if self.in_replica:  # a failed DataParallel call is diagnosed as a whole
            raise RuntimeError(problem)
        self.reject(RuntimeError(problem), rules.mixed_devices(operation, [(str(tag), tag.location) for tag in tags]))

    def needs_host(self, operation: str, error: Exception, tag: DeviceTag) -> None:
        # Scripts and libraries often try numpy() first.
        self.reject(error, rules.wrong_device(operation, "cpu", str(tag), tag.location), isinstance(error, TypeError))

    def reject(self, error: Exception, finding: Finding, is_often_caught: bool = False) -> None:
        self.refusals.raised(error, replace(finding, location=finding.location or frames.here()), is_often_caught)
        try:
            raise error
        finally:
            del error  # or it would keep this frame, and the frame it

    def refuse(self, what: str) -> Exception:
        error = super().refuse(what)
        reason = "virtual GPUs cannot emulate it; switch it off for this run, or audit on a machine with a GPU"
        self.refusals.raised(error, NotChecked(what, reason, "inconclusive"))
        return error

    def note(self, skip: NotChecked) -> None:
        self.recorder.note(skip)

    def note_compiled(self) -> None:
        """Note that the script uses code that real GPUs would run compiled."""
        self.note(NotChecked("torch.compile", "on virtual GPUs the code runs uncompiled"))

    def record(self, finding: Finding) -> None:
        self.recorder.record([finding])

    def withdraw(self, finding: Finding) -> None:
        self.recorder.withdraw(finding)

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.nn.functional.embedding and self.in_replica:
            kwargs = shortcuts.sparse_lookup(args, kwargs)
        result = VirtualGpus.dispatch(self, func, args, kwargs)
        if self.process.is_bad_fork:
            self._refuse_gpu_work(func, args, result)
        elif self.process.count_at_init is None and isinstance(result, torch.Tensor):
            self._note_first_use(self.tag_of(result))
        if self.refusals.pending and isinstance(result, torch.Tensor | float | tuple) and func != _GRAD:
            self.refusals.script_continued()
        return result

    def _note_first_use(self, tag: DeviceTag) -> None:
        """Fix the number of GPUs at the first GPU tensor, as the initialization of CUDA does."""
        if tag.index is not None and tag.certain:
            if not self.count:
                self._refuse_missing(tag.index)
            self.process.count_at_init = self.count

    def _refuse_gpu_work(self, func: Any, args: Sequence[Any], result: Any) -> None:
        """Refuse an operation on GPU tensors in a process that was forked after CUDA was initialized.

        A view needs no kernel, but whatever the process then does with it does.
        """
        results = tensors_in((result,))
        if results and any(self.tag_of(tensor).index is not None for tensor in (*tensors_in(args), *results)):
            self.reject(RuntimeError(_FORKED), rules.forked(self.name_of(func), get_worker_info() is not None))

    def replica_source(self, tensor: torch.Tensor) -> torch.Tensor:
        return shortcuts.as_table(tensor) if self.on_cpu else tensor

    def replica_copy(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        is_elsewhere = self.on_cpu and self.tag_of(tensor).index != index
        if not is_elsewhere or (twin := shortcuts.lazy_copy(tensor)) is None:
            return super().replica_copy(tensor, index)
        set_tag(tag_carrier(twin), DeviceTag(index, frames.current_site()))
        return twin

    def apply_replicas(self, original: Any, modules: Sequence[Any], inputs: Any, kwargs_tup: Any, devices: Any) -> Any:
        """Run torch's own ``parallel_apply`` with its threads taking turns, and return the replicas' outputs."""
        replicas: list[Any] = [functools.partial(_as_replica, module) for module in modules]
        if len(replicas) > 1:
            order = turns.Turns(len(replicas))
            replicas = [functools.partial(order.run, index, replica) for index, replica in enumerate(replicas)]
        with turns.waits_seen:
            return original(replicas, inputs, kwargs_tup, devices)

    def ended_with(self, error: BaseException | None) -> None:
        """Record the refusal behind an exception that left the script or a thread, and tidy its traceback."""
        if error is not None:
            self.explain(error)
            self.refusals.escaped(error)
            tracebacks.hide_our_frames(error)

    def explain(self, error: BaseException) -> None:
        """Attach a refusal to an error that torch or a library has raised only because there is no real GPU."""
        causes = filter(None, map(gpu_only.cause_of, tracebacks.chain(error, context=False)))
        if self.on_cpu and refusals.behind(error) is None and (what := next(causes, None)):
            vars(error).update(vars(self.refuse(what)))

    def __enter__(self) -> "ScriptGpus":
        _follow_forks()
        cleanup = self.process.cleanup
        cleanup.enter_context(_patches)
        cleanup.enter_context(cuda_process.cuda_build)
        if self.on_cpu:
            cleanup.enter_context(cuda_process.kernels_of_packages)
        super().__enter__()
        cleanup.callback(super().__exit__)
        cleanup.enter_context(cuda_process.script_defaults())
        return self

    def __exit__(self, *exception: Any) -> None:
        for state in list(self.process.threads.values()):
            state["machine"] = None
        self.process.cleanup.close()
        self.ended_with(exception[1] if exception else None)


def _as_replica(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a replica's forward with ``in_replica`` set, and return its output."""
    gpus: Any = active()
    before, gpus.in_replica = gpus.in_replica, True
    try:
        return module(*args, **kwargs)
    finally:
        gpus.in_replica = before


def _start_thread(gpus: Machine, original: Any, thread: threading.Thread) -> None:
    """Start a thread that sees the same GPUs, with a current device of its own."""
    if isinstance(gpus, ScriptGpus):
        thread_gpus, run = copy.copy(gpus), thread.run
        thread_gpus.start_thread()

        def run_with_gpus() -> None:
            vars(thread).pop("run", None)
            with thread_gpus.serving_this_thread():
                thread_gpus.process.threads[id(thread_gpus)] = vars(this_thread)
                try:
                    run()
                except Exception as error:
                    thread_gpus.ended_with(error)
                    raise
                finally:
                    del thread_gpus.process.threads[id(thread_gpus)]

        vars(thread)["run"] = run_with_gpus
    original(thread)


def _compile(gpus: Machine, original: Any, model: Any = None, **options: Any) -> Any:
    """Emulate ``torch.compile``: return a model or a function that runs eagerly.

    A function counts as compiled only once it is called, since libraries decorate some that the script never uses.
    """
    compile_eagerly = functools.partial(original, model, backend="eager", disable=options.get("disable", False))
    if not isinstance(gpus, ScriptGpus):
        return compile_eagerly()
    gpus.process.cleanup.enter_context(private_dynamo.eager_compilation())
    compiled = compile_eagerly()
    if inspect.isfunction(model):
        return functools.wraps(compiled)(notifying(lambda *args, **kwargs: gpus.note_compiled())(compiled))
    if model is not None:  # or else it is a decorator, which calls torch.compile again
        gpus.note_compiled()
    return compiled


@functools.cache
def _follow_forks() -> None:
    """Register, once, a hook that tells a forked child whether its parent had initialized CUDA."""

    def forked() -> None:
        if isinstance(gpus := active(), ScriptGpus):
            gpus.process.is_bad_fork = gpus.process.count_at_init is not None

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forked)


def _excepthook(gpus: Machine, original: Any, error_type: Any, error: BaseException, trace: Any) -> None:
    if isinstance(gpus, ScriptGpus):
        gpus.ended_with(error)
    original(error_type, error, error.__traceback__)


def _emulated_calls() -> Iterator[EmulatedCall]:
    yield threading.Thread, "start", _start_thread
    yield sys, "excepthook", _excepthook
    yield torch, "compile", _compile
    yield from refusals.emulated_calls()


_patches = Shared(lambda: patched([*patches_for(_emulated_calls()), *tracebacks.patches()]))
