"""Records what CUDA's kernels hold beyond their results: temporaries, and the workspaces of cuBLAS and cuDNN."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.session import Session
from dpaudit.core.torch_private import autograd as private_autograd
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private.operators import Op, named_arguments, op_name
from dpaudit.core.trees import dtype_name
from dpaudit.fit.cards import Card
from dpaudit.fit.cuda import convolutions, temporaries
from dpaudit.fit.evidence import MIB, Role
from dpaudit.fit.inside.ledger import Ledger

__tracebackhide__ = True

_LEAST_LISTED = 16 * MIB  # allowance for an unknown kernel


@cache
def _name_if_it_has_any(op: Op) -> str | None:
    name = op_name(op).strip("_")
    is_plain = torch.Tag.pointwise in op.tags or op.namespace in private_memory.FUNCTIONAL_COLLECTIVES
    return None if is_plain or temporaries.has_none(name) else name


class Workspaces:
    """The recorder of one process."""

    def __init__(self, ledger: Ledger, card: Card, session: Session) -> None:
        self._ledger, self._session = ledger, session
        self._cublas_size = 32 * MIB if card.capability >= (9, 0) else 8 * MIB + 2**17  # torch's defaults
        self._handles: set[tuple[int, bool, int, int]] = set()
        self._oversized = temporaries.oversized()

    def record(
        self, op: Op, args: Any, kwargs: dict[str, Any], operands: list[Tensor], results: list[Tensor], gpu: int
    ) -> None:
        """Record what one call held while it ran."""
        if (name := _name_if_it_has_any(op)) is None or not operands:
            return
        ledger = self._ledger
        if not temporaries.is_known(name):
            allowance = 2 * sum(tensor.nbytes for tensor in (*operands, *results))
            ledger.release(ledger.hold(allowance, gpu, "possible"))
            if allowance >= _LEAST_LISTED:
                self._session.skip(f"the temporaries of {name}", "its kernel is unknown, so the error band is wider")
            return
        arguments = named_arguments(op, args, kwargs)
        if name in temporaries.PRODUCTS:
            self._keep_for_cublas(gpu, self._cublas_size)
            if name == "addmm":
                self._keep_for_cublas(gpu, MIB)
        if name in self._oversized and (surplus := operands[0].nbytes - results[0].nbytes) > 0:
            block = ledger.hold(surplus, gpu)
            block.role, block.shape, block.dtype = Role.ACTIVATIONS, tuple(operands[0].shape), dtype_name(operands[0])
            weakref.finalize(results[0].untyped_storage(), ledger.release, block)
        blocks = [ledger.hold(size, gpu) for size in temporaries.sizes(name, arguments, operands, results) if size]
        if name.startswith("convolution"):
            for likeliest, most in convolutions.workspaces(arguments, results):
                ledger.release(ledger.hold(likeliest, gpu, "optional"))
                if most > likeliest:
                    ledger.release(ledger.hold(most, gpu, "possible"))
        for block in reversed(blocks):
            ledger.release(block)

    def _keep_for_cublas(self, gpu: int, size: int) -> None:
        """Record a workspace once for each handle and stream. Backward runs in a thread with a handle of its own."""
        handle = gpu, private_autograd.in_backward(), self._ledger.stream_on(gpu), size
        if handle not in self._handles:
            self._handles.add(handle)
            self._ledger.hold(size, gpu)
