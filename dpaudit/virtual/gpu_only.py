"""Tells from an error's traceback whether the script asked for something that only a real GPU can do."""

import traceback

from dpaudit.core import frames
from dpaudit.virtual.machine import REFUSAL

# Packages that build or launch CUDA kernels, and fail in ways of their own where the CPU is the backing.
_KERNEL_PACKAGES = {
    "torch.utils.cpp_extension": "a compiled extension",
    "triton": "a Triton kernel",
    "cupy": "a CuPy kernel",
    "numba.cuda": "a Numba CUDA kernel",
    "apex": "an apex kernel",
    "flash_attn": "a FlashAttention kernel",
    "xformers": "an xFormers kernel",
}


def cause_of(error: BaseException) -> str | None:
    """Return a description of the kernel or CUDA call that raised this error for lack of a GPU, or None."""
    return _kernel_behind(error) or _cuda_call_behind(error)


def _kernel_behind(error: BaseException) -> str | None:
    """Return a description of the custom CUDA kernel whose package raised this error, or None."""
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_tb(error.__traceback__)]
    for package, what in _KERNEL_PACKAGES.items():
        if any(module.startswith(f"{package}.") for module in modules):
            where = frames.location(frames.error_site(error))
            return f"{what} (`{where.source}`)" if where else what
    return None


def _cuda_call_behind(error: BaseException) -> str | None:
    """Return the name of the function of torch.cuda or torch.accelerator that failed for lack of a GPU, or None.

    Most that have no emulation initialize CUDA first, and are refused there. The others call compiled code directly.
    """
    is_lack_of_gpu = isinstance(error, RuntimeError | AttributeError | AssertionError | ImportError)
    if not is_lack_of_gpu or hasattr(error, REFUSAL):
        return None
    name = None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(("torch.cuda.", "torch.accelerator.")):
            break
        name = f"{module}.{frame.f_code.co_name}"
    return name
