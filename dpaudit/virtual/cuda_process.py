"""Makes a script's process look like one on a machine with CUDA: torch's build, its defaults, and other packages."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, Shared, patched
from dpaudit.core.torch_private import modes as private_modes
from dpaudit.virtual import (
    absent_packages,
    apex_optimizers,
    cuda_calls,
    cuda_classes,
    flash_attention,
    legacy,
    triton_kernels,
)
from dpaudit.virtual.gpus import patches_for
from dpaudit.virtual.machine import Machine, active

__tracebackhide__ = True

# Defaults that keep libraries from fetching CUDA kernels as soon as they see a GPU.
_ENVIRONMENT = {"USE_HUB_KERNELS": "NO"}


def backing_device() -> torch.device:
    """Return the device that really computes: an outer machine's, the real GPU if there is one, or the CPU."""
    if (outer := active()) is not None:
        return outer.backing
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _restore_default_device(before: torch.device | None) -> None:
    """Undo a default device of cuda, with which every later tensor would fail."""
    now = private_modes.lasting_default_device()
    if now != before and now is not None and now.type == "cuda":
        torch.set_default_device(before)


def _restore_default_type(was_cuda: bool) -> None:
    if Machine.default_type_is_cuda and not was_cuda:
        torch.set_default_tensor_type(torch.empty(0, device="cpu").type())


@contextmanager
def script_defaults() -> Iterator[None]:
    """Set the environment's defaults for the block, and afterwards undo those that the script has set to CUDA."""
    with ExitStack() as stack:
        stack.callback(_restore_default_device, private_modes.lasting_default_device())
        stack.callback(_restore_default_type, Machine.default_type_is_cuda)
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            stack.callback(os.environ.pop, name, None)
        yield


def _set_default_tensor_type(gpus: Machine, original: Any, t: Any) -> None:
    """Emulate ``torch.set_default_tensor_type``, where a CUDA type also sets the default device."""
    tensor_type: Any = functools.reduce(getattr, t.split(".")[1:], torch) if isinstance(t, str) else t
    Machine.default_type_is_cuda = getattr(tensor_type, "is_cuda", False) is True
    if Machine.default_type_is_cuda:
        torch.set_default_dtype(tensor_type.dtype)
    if not (Machine.default_type_is_cuda and gpus.on_cpu):
        original(tensor_type.real if isinstance(tensor_type, legacy.TensorType) else tensor_type)


def _as_a_cuda_build() -> Iterator[Patch]:
    """Yield patches for CUDA's tensor types, and for what scripts choose features by, such as CUDA's version."""
    yield from patches_for([(torch, "set_default_tensor_type", _set_default_tensor_type)])
    yield from patches_for(cuda_calls.other_accelerators_hidden())
    if getattr(torch.version, "cuda", None) is None:
        yield Patch(torch.version, "cuda", lambda _: "12.8", is_class=True)
        yield Patch(torch.backends.cudnn, "version", lambda _: lambda: 90_000)
        yield Patch(torch.backends.cudnn, "is_available", lambda _: lambda: True)
    if backing_device().type == "cpu":
        yield Patch(torch.cuda, "Stream", lambda _: cuda_classes.CudaStream, is_class=True)


@contextmanager
def _standing_in() -> Iterator[None]:
    """Open the stand-ins for the kernels of other packages. A release without one of their names fails by itself."""
    with (
        patched_on_import([*triton_kernels.rows(), *flash_attention.rows()], optional=True),
        absent_packages.supplying(flash_attention.MODULES | apex_optimizers.MODULES),
    ):
        yield


kernels_of_packages = Shared(_standing_in)
cuda_build = Shared(lambda: patched(_as_a_cuda_build()))
