"""Private names that ``dpaudit fit`` needs to leave tensors uncomputed, and to run a rank without the others."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch

from dpaudit.core.torch_private.lookup import Feature, find
from dpaudit.core.torch_private.modes import TorchDispatchMode
from dpaudit.core.torch_private.operators import Op

_get_dispatch_mode = find("torch._C._get_dispatch_mode")
_FAKE_MODE = find("torch._C._TorchDispatchModeKey.FAKE")
_destroy_library = find("torch.library.Library._destroy")
_work_from_future = find("torch._C._distributed_c10d._create_work_from_future")
_COMPOSITE_KEY = find("torch._C.DispatchKey.CompositeImplicitAutograd")
_CPU_KEY, _DispatchKeySet = find("torch._C.DispatchKey.CPU"), find("torch._C.DispatchKeySet")

mapped_bytes: Callable[[Any], int] = find("torch._C.StorageBase.nbytes")  # whatever `UntypedStorage.nbytes` says
nll_loss, cross_entropy = find("torch._C._nn.nll_loss_nd"), find("torch._C._nn.cross_entropy_loss")

# CUDA's kernels, which the CPU's composite operators never choose.
flash_attention = find("torch.ops.aten._scaled_dot_product_flash_attention")
efficient_attention = find("torch.ops.aten._scaled_dot_product_efficient_attention")
math_attention = find("torch.ops.aten._scaled_dot_product_attention_math")
widening_softmax, widening_log_softmax = find("torch.ops.aten._softmax"), find("torch.ops.aten._log_softmax")
_has_kernel_for = find("torch._C._dispatch_has_kernel_for_dispatch_key")
HAS_FUSED_RMS_NORM = torch.__version__ >= "2.9"

# Operators, by ``op_name``.
COPY, PACK_SEQUENCE, READ_NUMBER = "_to_copy", "_pack_padded_sequence", "_local_scalar_dense"
GROUPED_PRODUCT = "_grouped_mm"
WRITTEN_IN_PYTHON = "fsdp"  # a namespace
ALL_TRUE, ANY_TRUE = "_is_all_true", "_is_any_true"
ASSERTIONS = {"_assert_async", "_linalg_check_errors", "_assert_tensor_metadata"}
FIND_INFINITIES = "_amp_foreach_non_finite_check_and_unscale_"
FUNCTIONAL_COLLECTIVES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor"}  # namespaces
FUNCTIONAL_WAITS = {"_c10d_functional::wait_tensor", "_c10d_functional::wait_tensors"}

_DISTRIBUTED_CHECKPOINTS = Feature("the size of distributed checkpoints")
WRITE_DISTRIBUTED_CHECKPOINT = _DISTRIBUTED_CHECKPOINTS.on_import(
    "torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"
)
READ_DISTRIBUTED_CHECKPOINT = _DISTRIBUTED_CHECKPOINTS.on_import(
    "torch.distributed.checkpoint.state_dict_loader", "_load_state_dict"
)

_COMMUNICATING = ("torch.distributed.", "torch.nn.parallel.distributed.")
_PASSING_ON = ("torch._dynamo.", "torch._compile.", "torch._ops.", "torch.utils.")
_COMPUTING = ("torch.distributed.tensor.", "torch.distributed._tensor.", "torch.distributed.pipelining.")


class UncompiledDispatchMode(TorchDispatchMode):
    """A dispatch mode without torch's guard against the compiler, which costs time and adds frames to every stack."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def in_fake_mode() -> bool:
    """Return whether a FakeTensorMode is on, as it is while DTensor works out a result's shape."""
    return _get_dispatch_mode(_FAKE_MODE) is not None


@cache
def has_meta_kernel(packet: Any) -> bool:
    """Return whether an operator's shapes can be worked out. Those of fused attention cannot in the oldest releases."""
    return bool(packet) and _has_kernel_for(packet.default.name(), "Meta")


def schema_of(op: Op) -> Any:
    """Return an operator's schema."""
    return op._schema


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run the parts that a composite operator has on the CPU, and return its result."""
    return op._op_dk(_COMPOSITE_KEY, *args, **kwargs)


def run_cpu_kernel(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's CPU kernel directly, so that a dispatch mode sees the operators inside it."""
    return op.redispatch(_DispatchKeySet(_CPU_KEY), *args, **kwargs)


@contextmanager
def composites_replaced(kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
    """Give composite operators other parts inside this block, in every thread. Autograd records those parts."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "AutogradCPU")
        yield
    finally:
        _destroy_library(library)


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """Return what a c10d operator returns for a collective that is over. DDP reads the tensors from its future."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _work_from_future(future).boxed()


def fake_backend() -> str:
    """Register torch's process group that needs no other rank and sends nothing, and return its backend's name."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return "fake"


def is_communication_code(stack: Iterable[FrameType]) -> bool:
    """Return whether the innermost of these frames is DDP's, FSDP's or a collective's, and not a model's arithmetic."""
    modules = (f"{frame.f_globals.get('__name__')}." for frame in stack)
    module = next((module for module in modules if not module.startswith(_PASSING_ON)), "")
    return module.startswith(_COMMUNICATING) and not module.startswith(_COMPUTING)


def write_empty_record(archive: Any, name: str, size: int) -> bool:
    """Leave a hole of this size in a checkpoint's archive, and return True; or False before torch 2.5."""
    if write := getattr(archive, "write_record_metadata", None):
        write(name, size)
    return write is not None
