"""Finds the lines that write to Python objects, and whether the same forward reads the value back."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

from torch import nn

from dpaudit.core import frames
from dpaudit.core.patches import Patch, patched
from dpaudit.dp.emulator.probe import module_name
from dpaudit.dp.evidence import Spot
from dpaudit.sandbox.objects import Holder


class LineWatch:
    """A context manager that checks a few objects after every line of the model's code."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._watched = [(holder, holder.read()) for holder in {id(holder): holder for holder in holders}.values()]
        self.written_at: dict[str, Spot] = {}
        self.writers: dict[str, set[frames.Site]] = {}
        self._reads: dict[str, list[tuple[frames.Site, Any]]] = defaultdict(list)
        self._by_attribute: dict[Any, set[Holder]] = defaultdict(set)  # those that were written
        self._patch = patched([Patch(nn.Module, "__getattribute__", self._noting_reads)])
        self._last: tuple[frames.Site, str | None] | None = None

    def __enter__(self) -> "LineWatch":
        self._patch.__enter__()
        self._before = sys.gettrace()
        sys.settrace(self._on_event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._before)
        self._patch.__exit__()

    def readers(self, name: str, reaches_output: Callable[[Any], bool]) -> set[CodeType]:
        """Return the functions that read an attribute after it was first written, for more than adding to it."""
        writers = self.writers.get(name, set())
        return {site[0] for site, value in self._reads[name] if site not in writers or reaches_output(value)}

    def _noting_reads(self, original: Any) -> Any:
        def getattribute(module: nn.Module, key: str) -> Any:
            for holder in self._by_attribute.get(key, ()):
                if holder.target is original(module, "__dict__"):
                    site = (reader := frames.caller()).f_code, reader.f_lineno
                    self._reads[holder.slot_name(key)].append((site, holder.target.get(key)))
            return original(module, key)

        return getattribute

    def _on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        """Attribute any change of a watched object to the line that has just run.

        This is the ``sys.settrace`` callback.
        """
        if frames.code_owner(frame.f_code.co_filename) >= frames.TORCH:
            return None
        for index, (holder, saved) in enumerate(self._watched):
            if self._last and (keys := holder.changed_keys(saved)):
                self._watched[index] = holder, holder.read()
                for key in keys:
                    name = holder.slot_name(key)
                    self.written_at.setdefault(name, Spot(frames.location(self._last[0]), self._last[1]))
                    self.writers.setdefault(name, set()).add(self._last[0])
                    self._by_attribute[key].add(holder)
        # After a return, the rest of the caller's line runs with no event of its own.
        current = frames.user_frame(frame.f_back) if event == "return" and frame.f_back else frame
        self._last = (current.f_code, current.f_lineno), module_name([current])
        return self._on_event
