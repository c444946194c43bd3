"""Virtual GPUs for a whole script: they reach its threads, say why they refuse things, and clean up after it."""

import copy
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from dpaudit.core import frames
from dpaudit.core.patches import Shared, patched
from dpaudit.core.torch_private import virtual as private
from dpaudit.report.records import Location
from dpaudit.virtual import shortcuts
from dpaudit.virtual.gpus import VirtualGpus, patches_for
from dpaudit.virtual.machine import Entry, Machine, active, this_thread
from dpaudit.virtual.tags import DeviceTag, set_tag, tag_carrier

# Packages that build or launch CUDA kernels, and fail in ways of their own where the CPU is the backing.
_KERNEL_MAKERS = {
    "torch.utils.cpp_extension": "a compiled extension",
    "triton": "a Triton kernel",
    "cupy": "a CuPy kernel",
    "numba.cuda": "a Numba CUDA kernel",
    "apex": "an apex kernel",
    "flash_attn": "a FlashAttention kernel",
    "xformers": "an xFormers kernel",
}
# Defaults that keep libraries from fetching CUDA kernels as soon as they see a GPU.
_ENVIRONMENT = {"USE_HUB_KERNELS": "NO"}
_GUESSED = DeviceTag(0, certain=False)


class ScriptGpus(VirtualGpus):
    def __init__(
        self,
        count: int,
        on_misplaced: Callable[[str, Sequence[DeviceTag], Location | None], None],
        on_skipped: Callable[[str, str], None],
    ) -> None:
        super().__init__(count, _backing())
        self.on_misplaced = on_misplaced
        self.on_skipped = on_skipped
        self.in_replica = False
        self.lasting = ExitStack()  # undone when the script ends

    def index_of(self, device: Any) -> int | None:
        index = super().index_of(device)
        if index is not None and index >= self.count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal: cuda:{index} was asked for, and dpaudit made {self.count} "
                f"virtual GPUs; give it at least {index + 1}"
            )
        return index

    def default_tag(self, tensor: torch.Tensor) -> DeviceTag:
        # Computed out of sight, by an extension. Most other untagged tensors are older than the GPUs.
        if self.on_cpu and not self.in_backward and tensor.grad_fn is not None and tensor._base is None:
            return _GUESSED
        return super().default_tag(tensor)

    def misplaced(self, operation: str, problem: str, tags: Sequence[DeviceTag]) -> None:
        # A failed DataParallel call is diagnosed as a whole. Scripts often try numpy() first and catch its refusal.
        if not self.in_replica and len(tags) > 1:
            self.on_misplaced(operation, tags, frames.here())
        super().misplaced(operation, problem, tags)

    def refuse(self, what: str) -> Exception:
        self.on_skipped(what, "virtual GPUs cannot emulate it")
        return super().refuse(what)

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.nn.functional.embedding and self.in_replica:
            kwargs = shortcuts.sparse_lookup(args, kwargs)
        return super().dispatch(func, args, kwargs)

    def replica_source(self, tensor: torch.Tensor) -> torch.Tensor:
        return shortcuts.as_table(tensor) if self.on_cpu else tensor

    def replica_copy(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        is_elsewhere = self.on_cpu and self.tag_of(tensor).index != index
        if not is_elsewhere or (twin := shortcuts.lazy_copy(tensor)) is None:
            return super().replica_copy(tensor, index)
        set_tag(tag_carrier(twin), DeviceTag(index, frames.current_site()))
        return twin

    def run_replica(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before, self.in_replica = self.in_replica, True
        try:
            return super().run_replica(index, module, args, kwargs)
        finally:
            self.in_replica = before

    def __enter__(self) -> "ScriptGpus":
        self.lasting.enter_context(_patches)
        super().__enter__()
        self.lasting.callback(super().__exit__)
        self.lasting.callback(_restore_default_device, private.lasting_default_device())
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            self.lasting.callback(os.environ.pop, name, None)
        self.threads: dict[int, dict[str, Any]] = {}  # the state of each running thread that the script started
        return self

    def __exit__(self, *exception: object) -> None:
        for state in list(self.threads.values()):
            state["machine"] = None
        self.lasting.close()
        if self.on_cpu and isinstance(error := exception[1], Exception) and (what := _kernel_behind(error)):
            self.refuse(what)


def _backing() -> torch.device:
    if (outer := active()) is not None:
        return outer.backing
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _restore_default_device(before: torch.device | None) -> None:
    """A default of cuda would make every later tensor fail."""
    now = private.lasting_default_device()
    if now != before and now is not None and now.type == "cuda":
        torch.set_default_device(before)


def _kernel_behind(error: Exception) -> str | None:
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_tb(error.__traceback__)]
    for package, what in _KERNEL_MAKERS.items():
        if any(module.startswith(f"{package}.") for module in modules):
            where = frames.location(frames.error_site(error))
            return f"{what} (`{where.source}`)" if where else what
    return None


def _start_thread(gpus: Machine, original: Any, thread: threading.Thread) -> None:
    """A new thread sees the same GPUs, with a current device of its own."""
    if isinstance(gpus, ScriptGpus):
        own, run = copy.copy(gpus), thread.run
        own.current, own.in_backward, own.in_replica, own.autocasts = 0, False, False, []

        def run_with_gpus() -> None:
            vars(thread).pop("run", None)
            with own.serving_this_thread():
                own.threads[id(own)] = vars(this_thread)
                try:
                    run()
                finally:
                    del own.threads[id(own)]

        vars(thread)["run"] = run_with_gpus
    original(thread)


def _compile(gpus: Machine, original: Any, model: Any = None, **options: Any) -> Any:
    if isinstance(gpus, ScriptGpus):
        gpus.on_skipped("torch.compile", "on virtual GPUs the code runs uncompiled")
        gpus.lasting.enter_context(private.eager_compilation())
    return original(model, backend="eager", disable=options.get("disable", False))


def _set_default_tensor_type(gpus: Machine, original: Any, t: Any) -> None:
    kind: Any = getattr(torch.cuda, t.rpartition(".")[2], t) if isinstance(t, str) and ".cuda." in t else t
    if getattr(kind, "is_cuda", False) is True:
        torch.set_default_dtype(kind.dtype)
        torch.set_default_device("cuda")
    else:
        _restore_default_device(None)
        original(getattr(t, "real", t))


def _entries() -> Iterator[Entry]:
    yield threading.Thread, "start", _start_thread
    yield torch, "compile", _compile
    yield torch, "set_default_tensor_type", _set_default_tensor_type


_patches = Shared(lambda: patched(patches_for(_entries())))
