"""Finds the lines that write to Python objects, and whether the same forward reads the value back."""

import dis
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from dpaudit.core import frames
from dpaudit.dp.emulator.probe import module_name
from dpaudit.dp.evidence import Spot
from dpaudit.sandbox.objects import Holder


class LineWatch:
    """A context manager that checks a few objects after every line of the model's code."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self._watched = [(holder, holder.read()) for holder in {id(holder): holder for holder in holders}.values()]
        self.written_at: dict[str, Spot] = {}
        self.writers: dict[str, set[frames.Site]] = {}
        self._lines_after: dict[str, set[frames.Site]] = {}
        self._last: tuple[frames.Site, str | None] | None = None

    def __enter__(self) -> "LineWatch":
        self._before = sys.gettrace()
        sys.settrace(self._on_event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.settrace(self._before)

    def readers(self, name: str, attribute: Any) -> set[CodeType]:
        """The functions that read an attribute after it was first written."""
        return {site[0] for site in self._lines_after.get(name, ()) if _uses(site, attribute)}

    def _on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        if frames.code_owner(frame.f_code.co_filename) >= frames.TORCH:
            return None
        for at, (holder, saved) in enumerate(self._watched):
            if self._last and (keys := holder.changed_keys(saved)):
                self._watched[at] = holder, holder.read()
                for name in map(holder.slot_name, keys):
                    self.written_at.setdefault(name, Spot(frames.location(self._last[0]), self._last[1]))
                    self.writers.setdefault(name, set()).add(self._last[0])
                    self._lines_after.setdefault(name, set())
        if event == "line":
            for lines in self._lines_after.values():
                lines.add((frame.f_code, frame.f_lineno))
        # After a return, the rest of the caller's line runs with no event of its own.
        current = frames.user_frame(frame.f_back) if event == "return" and frame.f_back else frame
        self._last = (current.f_code, current.f_lineno), module_name([current])
        return self._on_event


def _uses(site: frames.Site, attribute: Any) -> bool:
    """Whether a line reads the attribute for more than adding to it."""
    code, line = site
    spans = [range(start, stop) for start, stop, at in code.co_lines() if at == line]
    steps = [step for step in dis.get_instructions(code) if any(step.offset in span for span in spans)]
    accesses = {step.opname for step in steps if step.argval == attribute}
    is_arithmetic = any(step.opname.startswith(("BINARY_OP", "BINARY_ADD", "INPLACE_")) for step in steps)
    return "LOAD_ATTR" in accesses and not ("STORE_ATTR" in accesses and is_arithmetic)
