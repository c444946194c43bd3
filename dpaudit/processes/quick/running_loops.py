"""Finds the iterators of the ``for`` loops that a frame is in, and moves iterators on. Does not import torch.

Python keeps such an iterator on the frame's value stack and offers no way to it, so this reads CPython's memory. A
wrong address would crash the script, so each is read only where all of this holds:

- The interpreter is one whose headers were checked, and objects of our own have the expected layout (``is_supported``).
- The bytecode says that the slot holds a loop's iterator at the frame's current instruction.
- Nothing can have freed that iterator: the frame is this thread's, and no finalizer is running. A suspended generator
  may be resumed by another thread, so its iterators are taken from what the garbage collector says that it holds.
"""

import ctypes
import dis
import gc
import itertools
import operator
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from dpaudit.core import frames

NEWEST_PYTHON = 3, 14  # raise it once its frames and its bytecode for loops have been checked

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG_BITS = 3  # from Python 3.14 on, a slot's lowest bits are flags
_LEAVING = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ALWAYS_JUMPING = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_SEQUENCE_ITERATORS = {type(iter(range(1))), type(iter([0])), type(iter((0,)))}
_INDEX = 0  # the field of an enumerate or a count
_NEXT, _STOP, _STRIDE, _TAKEN = 1, 2, 3, 4  # the fields of an islice


class Progress(NamedTuple):
    """How far an iterator has come."""

    position: int  # grows by one with each item
    remaining: int | None  # items, if it ends
    advance: Callable[[int], None]  # passes over so many items, without asking an inner iterator for them


@cache
def is_supported() -> bool:
    """Return whether this interpreter's memory may be read. If not, no loop is found."""
    is_known = sys.implementation.name == "cpython" and sys.version_info[:2] <= NEWEST_PYTHON
    if not is_known or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False
    next(sliced := itertools.islice(itertools.count(), 3, 11, 2))
    return (
        [_field(sliced, number).value for number in (_NEXT, _STOP, _STRIDE, _TAKEN)] == [5, 11, 2, 4]
        and _field(enumerate((), 7), _INDEX).value == _field(itertools.count(7), _INDEX).value == 7
        and _stack_shift() is not None
    )


def iterators(frame: FrameType) -> list[Any]:
    """Return the iterators of the loops that a running frame of this thread is in, outermost first."""
    stack = list(frames.outwards(sys._getframe(1)))  # with this frame in it, a cycle would keep the script's tensors
    if not is_supported() or frame not in stack or _is_finalizing(stack[: stack.index(frame)]):
        return []
    return [ctypes.cast(address, ctypes.py_object).value for address in _addresses(frame) if address]


def iterators_in(generator: "GeneratorType[Any, Any, Any]") -> list[Any]:
    """Return the iterators of the loops that a suspended generator is in, outermost first."""
    if not is_supported() or (frame := generator.gi_frame) is None or generator.gi_running:
        return []
    held = {id(part): part for part in gc.get_referents(generator, frame)}
    return [held[address] for address in _addresses(frame) if address in held]


def progress(iterator: Any) -> Progress | None:
    """Return the progress of an iterator over a range, list or tuple, or of an enumerate, count or islice."""
    kind = type(iterator)
    if kind in _SEQUENCE_ITERATORS:
        remaining = operator.length_hint(iterator)
        return Progress(-remaining, remaining, partial(_advance_in_sequence, iterator))
    if kind in (enumerate, itertools.count) and is_supported():
        index = _field(iterator, _INDEX).value
        is_elsewhere = index == sys.maxsize  # it counts in a Python object, as it does for any stride but 1
        return None if is_elsewhere else Progress(index, None, partial(_add_to, iterator, [_INDEX]))
    if kind is itertools.islice and is_supported():
        stop, stride, taken = (_field(iterator, number).value for number in (_STOP, _STRIDE, _TAKEN))
        advance = partial(_add_to, iterator, [_NEXT, _TAKEN])
        return Progress(taken, None if stop < 0 else stop - taken, advance) if stride == 1 else None
    return None


def assign(frame: FrameType, name: str, value: object) -> None:
    """Set a variable of a running function."""
    arguments = ctypes.py_object(frame), ctypes.c_int(0)  # made first: a call between the next two lets threads run
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(*arguments)


def _is_finalizing(callees: list[FrameType]) -> bool:
    """Return whether these frames may run because a caller is dropping its iterators, whose slots are then stale."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, GeneratorExit):
        error = error.__context__
    return error is not None or any(frame.f_code.co_name == "__del__" for frame in callees)


def _advance_in_sequence(iterator: Any, items: int) -> None:
    _, _, *state = iterator.__reduce__()
    if state:  # or else it has ended
        iterator.__setstate__((state[0] or 0) + items)


def _field(iterator: Any, number: int) -> ctypes.c_ssize_t:
    """Return one of the words that follow an object's header."""
    return ctypes.c_ssize_t.from_address(id(iterator) + object.__basicsize__ + number * _WORD)


def _add_to(iterator: Any, fields: list[int], items: int) -> None:
    for number in fields:
        field = _field(iterator, number)
        field.value = min(field.value + items, sys.maxsize - 1)


def _addresses(frame: FrameType) -> list[int]:
    """Return the addresses in the slots that hold the iterators of a frame's loops."""
    slots = _slots_of_loops(frame.f_code)
    offset = max((offset for offset in slots if offset <= frame.f_lasti), default=-1)
    start = _stack_start(frame) + (_stack_shift() or 0)
    return [_address_at(_data(frame) + start + slot * _WORD) for slot in slots.get(offset, ())]


def _address_at(place: int) -> int:
    return ctypes.c_size_t.from_address(place).value & ~_TAG_BITS


def _data(frame: FrameType) -> int:
    """Return the address of the structure that ends with a frame's variables and its value stack."""
    return id(frame) if sys.version_info < (3, 11) else _address_at(id(frame) + object.__basicsize__ + _WORD)


def _stack_start(frame: FrameType) -> int:
    """Return the bytes that precede the value stack, by the frame's own account of its size."""
    return frame.__sizeof__() - frame.f_code.co_stacksize * _WORD


@cache
def _stack_shift() -> int | None:
    """Return what to add to ``_stack_start`` for the stack's place in ``_data``, or None if no loop is found there."""
    loops, data, start = [iter([0]), iter([0])], _data(sys._getframe()), _stack_start(sys._getframe())
    for _ in loops[0]:
        for _ in loops[1]:
            for shift in range(0, -min(start, FrameType.__basicsize__ + _WORD), -_WORD):
                place = data + start + shift
                if [_address_at(place), _address_at(place + _WORD)] == list(map(id, loops)):
                    return shift
    return None


@lru_cache(maxsize=256)
def _slots_of_loops(code: CodeType) -> dict[int, tuple[int, ...]]:
    """Return, for each instruction's offset, the slots of the value stack that hold a loop's iterator while it runs.

    The result is empty for bytecode whose stack does not add up.
    """
    instructions = list(dis.get_instructions(code))
    places = {instruction.offset: place for place, instruction in enumerate(instructions)}
    slots: dict[int, tuple[int, ...]] = dict.fromkeys(places, ())
    depths: dict[int, int] = {}
    pending: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
    while pending:
        place, depth, loops = pending.pop()
        if depth > code.co_stacksize or depths.get(place, depth) != depth:
            return {}
        if place in depths or place == len(instructions):
            continue
        depths[place], instruction = depth, instructions[place]
        # A `return` inside a loop swaps its value with the iterator.
        swapped = {"SWAP": instruction.argval, "ROT_TWO": 2}.get(instruction.opname, 0)
        loops = tuple(slot for slot in loops if slot < depth - swapped)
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
