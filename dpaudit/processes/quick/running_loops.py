"""Finds the iterators of the ``for`` loops that a frame is in, and moves iterators on. Does not import torch.

Python keeps such an iterator on the frame's value stack and offers no way to it, so this reads CPython's memory. The
bytecode says which slots are in use. On any interpreter but those listed here, no loop is found.
"""

import ctypes
import dis
import itertools
import operator
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info < (3, 15)

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG_BITS = 3  # from Python 3.14 on, a slot's lowest bits are flags
_LEAVING = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPING = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_SEQUENCE_ITERATORS = {type(iter(range(1))), type(iter([0])), type(iter((0,)))}


class Progress(NamedTuple):
    """How far an iterator has come."""

    position: int  # grows by one with each item
    remaining: int | None  # items, if it ends
    advance: Callable[[int], None]  # passes over so many items, without asking an inner iterator for them


def iterators(frame: FrameType) -> list[Any]:
    """Return the iterators of the loops that a frame of this thread, or of a suspended generator, is in."""
    if not IS_SUPPORTED:
        return []
    code, slots = frame.f_code, _slots_of_loops(frame.f_code)
    offset = max((offset for offset in slots if offset <= frame.f_lasti), default=None)
    cells = code.co_cellvars if sys.version_info < (3, 11) else set(code.co_cellvars) - set(code.co_varnames)
    stack = _data(frame) + (_first_variable() + code.co_nlocals + len(cells) + len(code.co_freevars)) * _WORD
    addresses = [_address_at(stack + slot * _WORD) for slot in slots.get(offset, ())] if offset is not None else []
    return [ctypes.cast(address, ctypes.py_object).value for address in addresses if address]


def progress(iterator: Any) -> Progress | None:
    """Return the progress of an iterator over a range, list or tuple, or of an enumerate, count or islice."""
    kind = type(iterator)
    if kind in _SEQUENCE_ITERATORS:
        remaining = operator.length_hint(iterator)
        return Progress(-remaining, remaining, partial(_advance_in_sequence, iterator))
    if IS_SUPPORTED and kind in (enumerate, itertools.count):
        index = _field(iterator, 0)
        return Progress(index.value, None, partial(_add_to, iterator, [0])) if index.value != sys.maxsize else None
    if IS_SUPPORTED and kind is itertools.islice:
        _, stop, stride, taken = (_field(iterator, number).value for number in (1, 2, 3, 4))
        advance = partial(_add_to, iterator, [1, 4])
        return Progress(taken, None if stop < 0 else stop - taken, advance) if stride == 1 else None
    return None


def assign(frame: FrameType, name: str, value: object) -> None:
    """Set a variable of a running function."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _advance_in_sequence(iterator: Any, items: int) -> None:
    _, _, *state = iterator.__reduce__()
    if state:  # or else it has ended
        iterator.__setstate__((state[0] or 0) + items)


def _field(iterator: Any, number: int) -> ctypes.c_ssize_t:
    """Return one of the words that follow an object's header."""
    return ctypes.c_ssize_t.from_address(id(iterator) + object.__basicsize__ + number * _WORD)


def _add_to(iterator: Any, fields: list[int], items: int) -> None:
    for number in fields:
        _field(iterator, number).value += items


def _address_at(place: int) -> int:
    return ctypes.c_size_t.from_address(place).value & ~_TAG_BITS


def _data(frame: FrameType) -> int:
    """Return the address of the structure that ends with a frame's variables and its value stack."""
    return id(frame) if sys.version_info < (3, 11) else _address_at(id(frame) + object.__basicsize__ + _WORD)


@cache
def _first_variable() -> int:
    """Return the number of words that precede the variables in that structure."""

    def find(marker: object) -> int:
        data, word = _data(sys._getframe()), 0
        while _address_at(data + word * _WORD) != id(marker):
            word += 1
        return word

    return find(object())


@lru_cache(maxsize=256)
def _slots_of_loops(code: CodeType) -> dict[int, tuple[int, ...]]:
    """Return, for each instruction's offset, the slots of the value stack that hold a loop's iterator while it runs."""
    instructions = list(dis.get_instructions(code))
    places = {instruction.offset: place for place, instruction in enumerate(instructions)}
    slots: dict[int, tuple[int, ...]] = dict.fromkeys(places, ())
    visited: set[int] = set()
    pending: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
    while pending:
        place, depth, loops = pending.pop()
        if place in visited or place == len(instructions):
            continue
        if depth > code.co_stacksize:
            return {}
        visited.add(place)
        instruction = instructions[place]
        loops = tuple(slot for slot in loops if slot < depth)
        if instruction.opname == "FOR_ITER" and depth - 1 not in loops:
            loops += (depth - 1,)
        slots[instruction.offset] = loops
        successors = [] if instruction.opname in _LEAVING | _ALWAYS_JUMPING else [(place + 1, False)]
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            successors.append((places[instruction.argval], True))
        for successor, jumps in successors:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
            pending.append((successor, max(depth + effect, 0), loops))  # a generator begins by dropping a value
    return slots
