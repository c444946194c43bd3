"""Converts between an axis *spec*, as users write ``in_dims`` and ``batch_dims``, and the batch axis of each input.

A spec is one axis, or a nesting of axes that mirrors the arguments, such as ``(0, {"mask": None})``.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dpaudit.core import trees
from dpaudit.core.batch import ITEMS, Axes, Axis, Batch, has_axis, is_array
from dpaudit.core.guard import BadArgument
from dpaudit.core.paths import ARGS, KWARGS, KeyPath, root

UNSET: Any = object()


def is_axis(spec: Any) -> bool:
    """Return whether the spec is a single entry, and not a nesting."""
    return spec is None or spec is UNSET or type(spec) is int or (isinstance(spec, str) and spec == ITEMS)


def validate(option: str, spec: Any) -> None:
    """Raise TypeError if the spec holds anything but axes, tuples, lists and dicts."""
    for path, node in trees.walk(spec, root(option)):
        if not is_axis(node) and not trees.is_container(node):
            raise TypeError(f"{path} must be an int, None or {ITEMS!r}, or a tuple, list or dict of them, not {node!r}")


def child_specs(option: str, spec: Any, value: Any, path: KeyPath, default: Any) -> list[tuple[trees.Child, Any]]:
    """Return each child of ``value`` with its part of ``spec``."""
    children = trees.children(value)
    if is_axis(spec):
        return [(child, spec) for child in children]
    if isinstance(spec, Mapping):
        names = [key for key, _ in children]
        if not any(name in spec for name in names) and spec:
            raise BadArgument(f"{option} names {list(spec)} for {path}, which has {names or 'no parts'}")
        return [(child, spec.get(name, default)) for child, name in zip(children, names, strict=True)]
    if len(spec) != len(children):
        actual = f"has {len(children)} parts" if children else f"is a {type(value).__name__}"
        raise BadArgument(f"{option} has {len(spec)} entries for {path}, which {actual}")
    return list(zip(children, spec, strict=True))


def without_axis(option: str, spec: Any, value: Any, path: KeyPath) -> Iterator[KeyPath]:
    """Yield the paths in ``value`` for which ``spec`` says None."""
    if spec is None:
        yield path
    elif not is_axis(spec):
        for (key, child), share in child_specs(option, spec, value, path, UNSET):
            yield from without_axis(option, share, child, path / key)


def resolve(option: str, spec: Any, module: torch.nn.Module, batch: Batch, default: Any) -> dict[KeyPath, Axis]:
    """Return the axis of every array and per-sample list, by path. Those that ``spec`` leaves UNSET are left out."""
    axes: dict[KeyPath, Axis] = {}
    lists: dict[KeyPath, tuple[list[Any], int]] = {}

    def visit(value: Any, path: KeyPath, part: Any) -> None:
        if part is UNSET:
            return
        if isinstance(value, PackedSequence):
            raise BadArgument(
                f"{path} is a PackedSequence, which cannot be split: pass padded data and pack in forward"
            )
        if is_array(value) and is_axis(part) and part != ITEMS:
            if part is not None and value.ndim and not has_axis(value, part):
                raise BadArgument(f"{option} gives {path} the axis {part}, but its shape is {tuple(value.shape)}")
            axes[path] = part % value.ndim if part is not None and value.ndim else None
        elif isinstance(part, str):
            if not isinstance(value, list | tuple):
                raise BadArgument(f"{option} says {ITEMS!r} for {path}, which is a {type(value).__name__}, not a list")
            axes[path] = ITEMS
        else:
            if type(part) is int and type(value) is list and value:
                lists[path] = value, part
            elif part is None and isinstance(value, list | tuple):
                axes[path] = None
            for (key, child), share in child_specs(option, part, value, path, default):
                # A list's arrays wait until it is known whether the list itself is the batch.
                if path not in lists:
                    visit(child, path / key, share)

    for path, value, part in _by_argument(option, spec, module, batch, default):
        visit(value, path, part)
    while lists:
        path, (items, axis) = next(iter(lists.items()))
        if _is_per_sample(items, axis, set(lengths(batch, axes).values())):
            axes[path] = ITEMS
        else:
            for index, item in enumerate(items):
                visit(item, path / index, axis)
        del lists[path]
    return axes


def lengths(batch: Batch, axes: Axes) -> dict[KeyPath, int]:
    """Return the number of samples in each input that has a batch axis."""
    return {
        path: len(node) if axis == ITEMS else node.shape[axis]
        for path, node in batch.nodes()
        if (axis := axes.get(path)) is not None
    }


def _is_per_sample(items: list[Any], axis: int, batch_sizes: set[int]) -> bool:
    """Return whether a list has one entry for each sample, as opposed to holding several batched tensors."""
    arrays = [node for _, node in trees.walk(items, root()) if is_array(node)]
    sizes = {array.shape[axis] if has_axis(array, axis) else None for array in arrays}
    if batch_sizes:
        return len(items) in batch_sizes and sizes != batch_sizes
    return len(sizes) != 1 or None in sizes


def _by_argument(option: str, spec: Any, module: Any, batch: Batch, default: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield the path, the value and the spec of each argument of the call."""
    parameters = inspect.signature(module.forward).parameters if not is_axis(spec) else {}
    names = [
        name
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if is_axis(spec):
        positional, named, default = [spec] * len(batch.args), {}, spec
    elif isinstance(spec, Mapping):
        positional, named = [], dict(spec)
    else:
        positional, named = list(spec), {}
        if len(positional) > len(batch.args) and isinstance(positional[-1], Mapping):
            named = dict(positional.pop())
        if not len(batch.args) <= len(positional) <= max(len(names), len(batch.args)):
            raise BadArgument(
                f"{option} has {len(positional)} entries, but the call has {len(batch.args)} positional arguments"
            )
        named = dict(zip(names, positional, strict=False)) | named
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [name for name in named if name not in parameters and not takes_any]:
        raise BadArgument(f"{option} names {unknown[0]!r}, but forward takes {', '.join(parameters) or 'nothing'}")
    positional += [named.get(name, default) for name in names[len(positional) :]] + [default] * len(batch.args)
    for index, value in enumerate(batch.args):
        yield ARGS / index, value, positional[index]
    for name, value in batch.kwargs.items():
        yield KWARGS / name, value, named.get(name, default)


def spec_for(value: Any, path: KeyPath, axes: Axes) -> Any:
    """Return the shortest spec that gives ``value`` these axes, or UNSET where any would do."""
    if path in axes:
        return axes[path]
    parts = {key: spec_for(child, path / key, axes) for key, child in trees.children(value)}
    used = {key: part for key, part in parts.items() if part is not UNSET}
    first = next(iter(used.values()), UNSET)
    if is_axis(first) and first != ITEMS and all(part == first for part in used.values()):
        # Under a bare axis, a list as long as the batch would be taken for per-sample data.
        return None if first is UNSET and type(value) is list and value else first
    if isinstance(value, tuple | list):
        return tuple(None if part is UNSET else part for part in parts.values())
    return {str(key) if isinstance(key, str) else key: part for key, part in used.items()}


def in_dims_for(batch: Batch, axes: Axes) -> Any:
    """Return the shortest ``in_dims`` that gives the batch these axes."""
    positional = [spec_for(value, ARGS / index, axes) for index, value in enumerate(batch.args)]
    named = {name: spec_for(value, KWARGS / name, axes) for name, value in batch.kwargs.items()}
    named = {name: part for name, part in named.items() if part is not UNSET}
    used = [part for part in (*positional, *named.values()) if part is not UNSET]
    if used and is_axis(used[0]) and all(part == used[0] for part in used):
        return used[0]
    positional = [None if part is UNSET else part for part in positional]
    return (*positional, named) if positional and named else named or tuple(positional)
