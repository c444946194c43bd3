"""Declares stand-ins: code for the CPU that runs in place of a kernel that exists only on a GPU.

A stand-in is listed in the report once it has run. Where a real GPU is the backing device, the kernel itself runs::

    FUSED_STEP = StandIn("somelib's fused_step", "torch.optim.Adam")
    fused_step = FUSED_STEP.listed(lambda original, *args: ...)
    row = "somelib.ops", "fused_step", without_gpu(fused_step)  # for patched_on_import

``cuda_process.py`` opens the rows. DeepSpeed's also serve ranks without GPUs, so ``processes/`` opens those.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dpaudit.report import skip_codes
from dpaudit.report.records import NotChecked
from dpaudit.virtual.machine import active

__tracebackhide__ = True


def is_needed() -> bool:
    """Return whether this thread sees virtual GPUs that the CPU backs."""
    return (machine := active()) is not None and machine.on_cpu


class StandIn(NamedTuple):
    """A kernel and what runs in its place, both in the report's words."""

    kernel: str
    substitute: str

    @property
    def entry(self) -> NotChecked:
        """Its entry in the report."""
        return NotChecked(self.kernel, f"{self.substitute} ran in its place", code=skip_codes.STAND_IN)

    def note(self) -> None:
        """List it in the report of this thread's virtual GPUs."""
        if (machine := active()) is not None:
            machine.note(self.entry)

    def listed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``function``, made to list this stand-in whenever it is called."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.note()
            return function(*args, **kwargs)

        return call


def without_gpu(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a patch's ``replace``, which calls ``function(original, ...)`` where a stand-in is needed."""

    def replace(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs) if is_needed() else original(*args, **kwargs)

        return call

    return replace
