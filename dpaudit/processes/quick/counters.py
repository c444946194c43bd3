"""Reads everything that may count a script's steps or epochs, starting from the frames that it is running."""

import gc
import inspect
import itertools
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from dpaudit.core import frames
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.core.unwrapping import unwrap
from dpaudit.processes.quick import running_loops

MOST_OBJECTS, DEEPEST = 3000, 7  # Lightning's count of steps is six attributes away from a frame
MOST_ENTRIES, MOST_ITEMS = 512, 16  # of a dict and of a list; larger ones hold data
LONGEST_HISTORY = 1_000_000  # entries that a jump adds to a list or a dict

# A scheduler keeps its place, and so its learning rate. What a loader holds moves with its sampler.
_LEFT_ALONE = (Tensor, Optimizer, LRScheduler, DataLoader, Dataset, Sampler, type, ModuleType, FunctionType)
_MACHINERY = {"torch", "dpaudit", "logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio"}
_PLAIN = {str, bytes, float, bool, type(None)}
_WRAPPING = (enumerate, zip, map, itertools.islice, itertools.chain)

_Part = tuple[Any, Any, Callable[[Any, int], None] | None]


class Counter(NamedTuple):
    """A value that may grow with the training, and the way to move it on."""

    value: int
    add: Callable[[int], None]
    is_loop: bool = False  # an iterator, or a pass over a DataLoader
    remaining: int | None = None  # items of a loop that ends


def script_frames() -> list[FrameType]:
    """Return this thread's frames of the script and of its libraries, outermost first."""
    return [frame for frame in frames.outwards() if is_scripts(frame)][::-1]


def is_scripts(frame: FrameType) -> bool:
    """Return whether a frame runs code of the script or of a library other than torch."""
    return frames.code_owner(frame.f_code.co_filename) <= frames.LIBRARY


def modules_by(owner: int, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model's modules, itself included, with methods by the user or by a library, each after its name."""
    modules = nn.Module.named_modules(model)
    return ((name, module) for name, module in modules if files_by(owner, cast(Any, type(module))))


@lru_cache(maxsize=2048)
def files_by(owner: int, kind: type) -> frozenset[str]:
    """Return the user's files, or the libraries', that hold methods of a class."""
    methods = (
        inspect.unwrap(part) for base in kind.__mro__ for part in vars(base).values() if type(part) is FunctionType
    )
    files = {method.__code__.co_filename for method in methods if type(method) is FunctionType}
    return frozenset(file for file in files if os.path.exists(file) and frames.code_owner(file) == owner)


class CountingLibraries:
    """Finds the libraries' files whose modules count steps, or are told them. Watching all of a model would be slow."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self._latest: dict[int, tuple[int, dict[tuple[str, Any], Any]]] = {}  # by a model's id, a step and its counts

    def note_call(self, model: nn.Module, arguments: dict[Any, Any], step: int) -> None:
        """Compare a model's whole numbers, and those that it is called with, to those of an earlier step."""
        earlier_step, earlier = self._latest.get(id(model), (None, {}))
        if step == earlier_step or not (modules := dict(modules_by(frames.LIBRARY, model))):
            return
        counts = {(prefix, name): value for prefix, module in modules.items() for name, value, _ in _counts_in(module)}
        counts |= {("<call>", name): value for name, value in arguments.items() if type(value) is int}
        self._latest[id(model)] = step, counts
        growing = {key[0] for key, value in counts.items() if value > earlier.get(key, value)}
        for prefix in growing:
            for module in [modules[prefix]] if prefix in modules else modules.values():
                self.files |= files_by(frames.LIBRARY, cast(Any, type(module)))


def whole_number_in(tensor: Any) -> int | None:
    """Return the value of a tensor that holds one whole number, as a buffer that counts steps does, or else None."""
    if not issubclass(type(tensor), Tensor):
        return None
    with private_dispatcher.unobserved():
        is_readable = private_tensors.has_readable_values(tensor) and not private_tensors.is_freed(tensor)
        number = tensor.item() if is_readable and tensor.numel() == 1 else None
    return int(number) if type(number) is int or (type(number) is float and number.is_integer()) else None


def read(stack: Iterable[FrameType]) -> dict[str, Counter]:
    """Return the counters that these frames can reach, by paths that are the same in every process."""
    counters: dict[str, Counter] = {}
    pending: deque[tuple[str, Any, int]] = deque(
        (f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}", frame, 0) for frame in stack
    )
    seen = {id(frame): frame for _, frame, _ in pending}  # held, so that no id is used twice
    while pending:
        path, owner, depth = pending.popleft()
        if counter := _as_counter(owner):
            counters.setdefault(path, counter)
        for name, part, assign in _parts(owner):
            value = unwrap(part)  # on one device a model may have no wrapper, and must have the same paths
            if type(value) is int:
                if assign:
                    counters.setdefault(f"{path}.{name}", Counter(value, partial(_add, assign, name, value)))
            elif id(value) not in seen and depth < DEEPEST and _may_hold_counters(value):
                is_in_sight = len(seen) < MOST_OBJECTS or type(owner) in (FrameType, GeneratorType, *_WRAPPING)
                if is_in_sight:
                    seen[id(value)] = value
                    pending.append((f"{path}.{name}", value, depth + 1))
    return counters


class CountingLoops:
    """The loops that take one turn for each batch of a pass, as ``for _ in range(len(loader)): next(batches)`` does."""

    def __init__(self) -> None:
        # To the running loops at the latest batch, by their iterators' ids.
        self._turns_left: dict[int, int | None] = {}

    def note_batch(self) -> None:
        """Note where the loops stand while a batch is fetched."""
        self._turns_left = {key: loop.remaining for key, loop in _loops(script_frames())}

    def skip_to_last(self, batches: int) -> bool:
        """Move them past the batches before the last one, which is being fetched. Return whether there are any."""
        # Such a loop has taken a turn since the batch before. It may not have counted this one yet.
        turns = (batches + 1, batches), (batches + 2, batches + 1)
        loops = _loops(script_frames())
        counting = [loop for key, loop in loops if (self._turns_left.get(key), loop.remaining) in turns]
        for loop in counting:
            loop.add(batches)
        return bool(counting)


def _loops(stack: Iterable[FrameType]) -> Iterator[tuple[int, Counter]]:
    """Yield the counters of the loops that these frames are in, each after its iterator's id."""
    pending = [iterator for frame in stack for iterator in running_loops.iterators(frame)]
    for iterator in itertools.islice(pending, MOST_OBJECTS):
        if counter := _as_counter(iterator):
            yield id(iterator), counter
        if type(iterator) in _WRAPPING:
            pending += (inner for _, inner, _ in _parts(iterator))
        elif type(iterator) is GeneratorType and not iterator.gi_running:
            pending += [*running_loops.iterators_in(iterator), iterator.gi_yieldfrom]


def _add(assign: Callable[[Any, int], None], name: Any, value: int, amount: int) -> None:
    assign(name, value + amount)  # not +=, as two frames may share one variable


def _as_counter(value: Any) -> Counter | None:
    """Return the counter of an iterator, or of a list of numbers or a numbered dict, which a script may index."""
    if progress := running_loops.progress(value):
        return Counter(progress.position, progress.advance, True, progress.remaining)
    if type(value) is list and value and isinstance(value[-1], int | float):
        return Counter(len(value), lambda amount: value.extend(value[-1:] * min(amount, LONGEST_HISTORY)))
    if type(value) in (dict, OrderedDict, defaultdict) and type(last := next(reversed(value), None)) is int:
        return Counter(last, partial(_add_entries, value))
    return None


def _add_entries(entries: dict[Any, Any], amount: int) -> None:
    """Repeat a dict's last entry under the keys that a jump passes over, since a moved counter may be one of them."""
    last, earlier, *_ = *itertools.islice(reversed(entries), 2), None
    stride = last - earlier if type(earlier) is int and earlier < last else 1
    for key in range(last + amount, last, -stride)[:LONGEST_HISTORY][::-1]:
        entries.setdefault(key, entries[last])


def _may_hold_counters(value: Any) -> bool:
    kind: Any = type(value)
    if kind in _PLAIN or issubclass(kind, _LEFT_ALONE) or (kind in (dict, OrderedDict, list, tuple, set) and not value):
        return False
    return not _is_machinery(kind)


@lru_cache(maxsize=1024)
def _is_machinery(kind: type) -> bool:
    """Return whether a class's counters belong to work in flight, as those of a queue or a loader's iterator do."""
    bases = [kind] if issubclass(kind, nn.Module) else kind.__mro__
    return any(str(base.__module__).partition(".")[0] in _MACHINERY for base in bases)


def _parts(owner: Any) -> Iterator[_Part]:
    """Yield the name and the value of each part, with the function that assigns to such a name. Runs no user code."""
    kind: Any = type(owner)
    if kind is FrameType:
        yield from _parts_of_frame(owner, running_loops.iterators(owner))
    elif kind is GeneratorType:
        if (frame := owner.gi_frame) and not owner.gi_running and is_scripts(frame):
            yield from _parts_of_frame(frame, running_loops.iterators_in(owner))
            yield "yield from", owner.gi_yieldfrom, None
    elif kind in _WRAPPING:
        held = (part for item in gc.get_referents(owner) for part in (item if type(item) is tuple else [item]))
        inner = (part for part in held if hasattr(type(part), "__next__"))
        yield from ((number, iterator, None) for number, iterator in enumerate(inner))
    elif kind in (list, tuple):
        yield from ((number, item, None) for number, item in enumerate(owner if len(owner) <= MOST_ITEMS else ()))
    else:
        attributes: Any = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else None
        for entries in (owner, attributes):
            if issubclass(type(entries), dict) and dict.__len__(entries) <= MOST_ENTRIES:
                assign = partial(dict.__setitem__, entries)
                named = ((name, value) for name, value in list(dict.items(entries)) if type(name) in (str, int))
                yield from ((name, value, assign) for name, value in named if name != "_modules")
        for name, slot in _slots(kind).items():
            with suppress(AttributeError):  # it has no value yet
                yield name, slot.__get__(owner), partial(object.__setattr__, owner)
        if issubclass(kind, nn.Module) and "_modules" in attributes:
            yield from _counts_in_model(owner)


@lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    """Return the descriptors of the attributes that a class lists in ``__slots__``."""
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {name: part for parts in declared for name, part in parts.items() if type(part) is MemberDescriptorType}


def _counts_in_model(model: nn.Module) -> Iterator[_Part]:
    """Yield the whole numbers that the modules of the user and of libraries keep."""
    for prefix, module in dict([*modules_by(frames.USER, model), *modules_by(frames.LIBRARY, model)]).items():
        yield from ((f"{prefix}.{name}".lstrip("."), value, assign) for name, value, assign in _counts_in(module))


def _counts_in(module: nn.Module) -> Iterator[_Part]:
    """Yield the whole numbers in a module's attributes and buffers. BatchNorm's count is left to torch."""
    for name, value in list(vars(module).items()):
        if type(value) is int:
            yield name, value, partial(_set_attribute, module, name)
    for name, buffer in nn.Module.named_buffers(module, recurse=False):
        if name != "num_batches_tracked" and (number := whole_number_in(buffer)) is not None:
            yield name, number, partial(_fill, buffer)


def _set_attribute(module: nn.Module, name: str, path: str, value: int) -> None:
    vars(module)[name] = value


def _fill(buffer: Tensor, path: str, value: int) -> None:
    with private_dispatcher.unobserved():
        buffer.data.fill_(value)


def _parts_of_frame(frame: FrameType, loops: list[Any]) -> Iterator[_Part]:
    for number, iterator in enumerate(loops):
        yield f"<loop {number}>", iterator, None
    if (local := frames.variables(frame)) is not frame.f_globals:
        assign = partial(running_loops.assign, frame)
        yield from ((name, value, assign) for name, value in list(local.items()))
    if frames.code_owner(frame.f_code.co_filename) == frames.USER:
        variables = [(name, value) for name, value in list(frame.f_globals.items()) if not name.startswith("__")]
        yield from ((name, value, frame.f_globals.__setitem__) for name, value in variables)
