"""``dpaudit.DataParallel``: an ``nn.DataParallel`` with a batch axis for each argument and each output."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from dpaudit.core import axis_spec, trees
from dpaudit.core.batch import ITEMS, Batch, chunk_rows, has_axis, is_array
from dpaudit.core.numerics import same_values
from dpaudit.core.paths import OUTPUT, KeyPath, root
from dpaudit.dp.wrappers import ReplicaInContext, TakesAxes
from dpaudit.report import wording


class DataParallel(nn.DataParallel[Any], TakesAxes):
    """An ``nn.DataParallel`` that takes axes as ``torch.vmap`` does.

    ``in_dims`` and ``out_dims`` are an int, or a nesting that mirrors the arguments or the output; both default to
    ``dim``. ``None`` gives every replica all of an argument, or keeps one copy of an output. ``"items"`` marks a list
    with one entry per sample. Keyword arguments go in a dict, alone or after the positional entries.
    """

    __module__ = "dpaudit"  # the name that pickles store

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        *,
        in_dims: Any = axis_spec.UNSET,
        out_dims: Any = axis_spec.UNSET,
    ) -> None:
        axis_spec.validate("in_dims", in_dims)
        axis_spec.validate("out_dims", out_dims)
        super().__init__(module, device_ids, output_device, dim)
        self.dim = dim  # torch drops it when there is no GPU
        self.in_dims = dim if in_dims is axis_spec.UNSET else in_dims
        self.out_dims = dim if out_dims is axis_spec.UNSET else out_dims

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Any]) -> Any:
        """Return each replica's args and kwargs, cut along ``in_dims``."""
        batch = Batch(inputs, kwargs or {})
        axes = axis_spec.resolve("in_dims", self.in_dims, self.module, batch, self.dim)
        lengths = axis_spec.lengths(batch, axes)
        if len(set(lengths.values())) > 1:
            described = wording.listing(f"{path} has {length}" for path, length in lengths.items())
            raise ValueError(
                f"the arguments disagree on the batch size: {described}. "
                "Give each its batch axis in in_dims, or None if every replica needs all of it"
            )
        size = next(iter(lengths.values()), 0)
        chunks = [
            Batch(*self._moved(tuple(batch.select(axes, size, rows)), device))
            for rows, device in zip(chunk_rows(size, len(device_ids)), device_ids, strict=False)
        ]
        return tuple(chunk.args for chunk in chunks), tuple(chunk.kwargs for chunk in chunks)

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        """Run the replicas under the caller's autocast dtype, and return their outputs."""
        device_type = self.src_device_obj.type
        if torch.is_autocast_enabled(device_type):
            # torch tells a replica's thread that autocast is on, but not its dtype.
            autocast = functools.partial(torch.autocast, device_type, dtype=torch.get_autocast_dtype(device_type))
            replicas = [ReplicaInContext(replica, autocast) for replica in replicas]
        return super().parallel_apply(replicas, inputs, kwargs)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        """Return the replicas' outputs, joined along ``out_dims``."""
        return self._join(list(outputs), OUTPUT, self.out_dims, output_device)

    def _moved(self, value: Any, device: Any) -> Any:
        target = torch.device(self.src_device_obj.type, device) if isinstance(device, int) else device
        return trees.mapped(value, root(), lambda _, node: node.to(target) if isinstance(node, torch.Tensor) else node)

    def _join(self, parts: list[Any], path: KeyPath, spec: Any, device: Any) -> Any:
        """Join the replicas' values at one path of the output as ``spec`` says, recursing into containers."""
        first = parts[0]
        if spec is None:
            return self._moved(first, device)
        if len({_sort_of(part) for part in parts}) > 1:
            raise ValueError(
                f"the replicas disagree on {path}: {wording.listing(type(value).__name__ for value in parts)}"
            )
        if spec == ITEMS:
            if not isinstance(first, list | tuple):
                raise ValueError(f"out_dims says {ITEMS!r} for {path}, which is a {type(first).__name__}, not a list")
            return self._moved(type(first)([item for part in parts for item in part]), device)
        if is_array(first) and axis_spec.is_axis(spec):
            return _concatenate(self._moved(parts, device), path, spec)
        shares = axis_spec.child_specs("out_dims", spec, first, path, self.dim)
        children = [dict(trees.children(part)) for part in parts]
        if any(entries.keys() != children[0].keys() for entries in children):
            raise ValueError(f"the replicas disagree on the entries of {path}; if it has one per sample, say {ITEMS!r}")
        if not shares and not all(same_values(part, first, 0) for part in parts):
            raise ValueError(f"{path} is a {type(first).__name__} that differs between replicas: return a tensor")
        joined = {
            key: self._join([entries[key] for entries in children], path / key, share, device)
            for (key, _), share in shares
        }
        return trees.rebuilt(first, joined) if joined else first


def _sort_of(value: Any) -> type:
    """Return a value's type, counting all tensor subclasses as one."""
    return torch.Tensor if isinstance(value, torch.Tensor) else type(value)


def _concatenate(parts: list[Any], path: KeyPath, axis: int) -> Any:
    """Concatenate tensors or arrays along an axis. Scalars are stacked."""
    library: Any = torch if isinstance(parts[0], torch.Tensor) else np
    if all(part.ndim == 0 for part in parts):
        return library.stack(parts)
    if all(has_axis(part, axis) for part in parts):
        others = {tuple(size for index, size in enumerate(part.shape) if index != axis % part.ndim) for part in parts}
        if len(others) == 1:
            return library.concatenate(parts, axis)
    shapes = wording.chunks([tuple(part.shape) for part in parts])
    raise ValueError(f"{path} cannot be joined along axis {axis}: the replicas returned {shapes}")
