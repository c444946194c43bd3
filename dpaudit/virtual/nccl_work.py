"""The ``Work`` of calls for which gloo's lacks what NCCL's has: a future, and a wait that can be repeated."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpaudit.core.torch_private.modes import no_function_modes

__tracebackhide__ = True

_Work: Any = dist.Work if dist.is_available() else object


class ReduceScatter(_Work):
    """The ``Work`` of a reduce_scatter. gloo's has no future, and writes the outputs anew at each wait."""

    def __init__(self, work: Any, outputs: list[Tensor]) -> None:
        super().__init__()
        self._pending, self._outputs = [work], outputs

    def wait(self, timeout: Any = None) -> bool:
        while self._pending:
            self._pending.pop().wait()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._pending)

    def get_future(self) -> Any:
        """Finish the collective, and return a future that has its outputs."""
        self.wait()
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class Messages(_Work):
    """The ``Work`` of a send, a receive or a batch of calls. ``afterwards`` is called once they have finished.

    gloo finishes a message only inside ``wait``. The peer may first need another message from this rank, so a script
    that asks for a future, or polls, is not made to wait: a thread waits for it.
    """

    def __init__(
        self, works: Sequence[Any], tensors: list[Tensor], afterwards: Callable[[], object] | None = None
    ) -> None:
        super().__init__()
        self._pending, self._tensors, self._afterwards = list(works), tensors, afterwards
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def _finish(self, *timeout: Any) -> None:
        while self._pending:
            self._pending[0].wait(*timeout)
            del self._pending[0]
        if self._afterwards:
            with no_function_modes():
                self._afterwards()
            self._afterwards = None

    def wait(self, timeout: Any = None) -> bool:
        if self._future is not None:
            self._future.wait()
        elif timeout is None:
            self._finish()
        else:
            self._finish(timeout)
        return True

    def is_completed(self) -> bool:
        return not (self._pending or self._afterwards) or bool(self.get_future().done())

    def get_future(self) -> Any:
        """Return a future that gets the tensors once the messages have been sent or received."""
        if self._future is None:
            future: torch.futures.Future[Any] = torch.futures.Future()
            self._future = future
            threading.Thread(target=self._complete, args=[future], name="dpaudit-messages", daemon=True).start()
        return self._future

    def _complete(self, future: Any) -> None:
        try:
            self._finish()
        except RuntimeError as error:
            future.set_exception(error)
        else:
            future.set_result(self._tensors)
