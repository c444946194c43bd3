"""Reads the coming batches of a DataLoader pass, or their indices, and still gives each of them to the script."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

__tracebackhide__ = True


class ReadAhead(Iterator[Any]):
    """An iterator, and the items that were taken from it early. An error waits for its turn, which may never come."""

    def __init__(self, rest: Iterator[Any], copy: Callable[[Any], Any]) -> None:
        self._rest, self._copy = rest, copy
        self._error: Exception | None = None
        self.waiting: deque[Any] = deque()
        self.is_all = False  # the iterator has ended

    def read(self) -> bool:
        """Add a copy of the next item to those that wait, and return whether there was one."""
        if self.is_all or self._error is not None:
            return False
        try:
            self.waiting.append(self._copy(next(self._rest)))
        except StopIteration:
            self.is_all = True
        except Exception as error:
            self._error = error
        else:
            return True
        return False

    def __next__(self) -> Any:
        if self.waiting or self.read():
            return self.waiting.popleft()
        error, self._error = self._error, None
        raise StopIteration if error is None else error
