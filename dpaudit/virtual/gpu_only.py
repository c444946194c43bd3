"""Tells from an error's traceback whether the script asked for something that only a real GPU can do."""

import re
import traceback
from types import ModuleType

import torch

from dpaudit.core import frames
from dpaudit.virtual import cuda_classes

# Packages that build or launch CUDA kernels, and fail in ways of their own where the CPU is the backing.
_KERNEL_PACKAGES = {
    "torch.utils.cpp_extension": "a compiled extension",
    "triton": "a Triton kernel",
    "cupy": "a CuPy kernel",
    "numba.cuda": "a Numba CUDA kernel",
    "apex": "an apex kernel",
    "flash_attn": "a FlashAttention kernel",
    "flash_attn_interface": "a FlashAttention 3 kernel",
    "xformers": "an xFormers kernel",
    "transformer_engine": "a Transformer Engine kernel",
    "pynvml": "NVML",
}
_CUDA_MODULES = ("torch.cuda.", "torch.accelerator.", "torch.backends.cuda.", "torch.backends.cudnn.")
_CUDA_NAME = re.compile("cuda|cudnn|cublas|nccl|nvtx", re.IGNORECASE)
# Compiled code leaves no frame, so only its words tell that it has missed CUDA's libraries, driver or programs.
_NO_CUDA = re.compile(
    r"not (linked|compiled|built) with (support for )?cuda|without ATen_cuda|instantiate dummy base class"
    r"|from the '\w*CUDA' backend|no NVIDIA driver|CUDA driver version is insufficient|no CUDA-capable device"
    r"|lib(cuda|cudart|cublas|cudnn|nccl|nvrtc|nvidia-ml)\.so|No such file or directory: '(nvidia-smi|nvcc)'",
    re.IGNORECASE,
)


def cause_of(error: BaseException) -> str | None:
    """Return a description of the kernel or CUDA call that raised this error for lack of a GPU, or None."""
    if what := _kernel_behind(error):
        return _with_line(what, error)
    if name := _cuda_call_behind(error) or _missing_attribute(error):
        return name
    is_compiled_codes = isinstance(error, RuntimeError | AssertionError | OSError | ImportError)
    return _with_line("a call of CUDA", error) if is_compiled_codes and _NO_CUDA.search(str(error)) else None


def _with_line(what: str, error: BaseException) -> str:
    where = frames.location(frames.error_site(error))
    return f"{what} (`{where.source}`)" if where and where.source else what


def _kernel_behind(error: BaseException) -> str | None:
    """Return a description of the custom CUDA kernel whose package raised this error, or None."""
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ImportError):  # most of these packages cannot even be installed without CUDA
        modules.append(f"{error.name}.")
    for package, what in _KERNEL_PACKAGES.items():
        if any(module.startswith(f"{package}.") for module in modules):
            return what
    return None


def _missing_attribute(error: BaseException) -> str | None:
    """Return the name of an attribute that was missed, if a CUDA build of torch or a real GPU's object has it."""
    if not isinstance(error, AttributeError) or not error.name:
        return None
    owner, name = error.obj, error.name
    if isinstance(owner, ModuleType):
        if owner.__name__.partition(".")[0] in _KERNEL_PACKAGES and not hasattr(owner, "__file__"):  # we supplied it
            return f"{owner.__name__}.{name}"
        is_compiled = owner.__name__.split(".")[:2] == ["torch", "_C"]
        return f"{owner.__name__}.{name}" if is_compiled and _CUDA_NAME.search(name) else None
    if isinstance(owner, cuda_classes.Properties):
        return f"the property {name} of a GPU"
    for emulated, real in ((cuda_classes.Event, torch.cuda.Event), (cuda_classes.Stream, torch.cuda.Stream)):
        if type(owner) is emulated and hasattr(real, name):
            return f"torch.cuda.{emulated.__name__}.{name}"
    return None


def _cuda_call_behind(error: BaseException) -> str | None:
    """Return the name of the function of torch.cuda or torch.accelerator that failed for lack of a GPU, or None.

    Most that have no emulation initialize CUDA first, and are refused there. The others call compiled code directly.
    """
    if not isinstance(error, RuntimeError | AttributeError | AssertionError | ImportError):
        return None
    name = None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("dpaudit."):  # the function mode, which only passed the call on
            continue
        if not f"{module}.".startswith(_CUDA_MODULES):
            break
        name = f"{module}.{frame.f_code.co_name}"
    return name
