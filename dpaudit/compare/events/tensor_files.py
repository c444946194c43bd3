"""Stores values with tensors in files. Large tensors are mapped when they are read, and so take no memory."""

import io
import mmap
import pickle
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from dpaudit.compare.events import weights
from dpaudit.core.torch_private import dispatcher as private_dispatcher

LEAST_MAPPED = 2**20  # bytes; a smaller tensor is copied sooner than it is mapped
_ALIGNMENT = 64  # as torch's own allocator has it


class Position(NamedTuple):
    """Where a value lies in its file."""

    pickle: int  # the offset of its pickle
    buffers: tuple[slice, ...] = ()  # the bytes of the tensors that were written apart from it


def _tensor(data: bytearray | memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype, device="cpu")


class TensorPickler(pickle.Pickler):
    """Writes a tensor's own values, and not the whole storage that it may be a view of."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        # A single element counts as contiguous whatever its stride, which a view as bytes refuses.
        flat = weights.on_host(value).contiguous().as_strided((value.numel(),), (1,))
        # Tensor.numpy() would forbid for good that the storage is resized, which is how FSDP frees it.
        data: Any = np.from_dlpack(flat.view(torch.uint8))
        return _tensor, (pickle.PickleBuffer(data), value.dtype, tuple(value.shape))


def dumps(value: Any, buffer_callback: Any = None) -> bytes:
    """Return the value's pickle, which ``loads`` reads."""
    with private_dispatcher.unobserved():
        TensorPickler(buffer := io.BytesIO(), protocol=5, buffer_callback=buffer_callback).dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Return the value that ``dumps`` has pickled."""
    with private_dispatcher.unobserved():
        return pickle.loads(data)


def append(file: IO[bytes], value: Any, *, to_be_mapped: bool) -> Position:
    """Write a value at the end of a file, and return where it lies.

    Each mapping holds a file descriptor, so a value that may be kept with many others is not ``to_be_mapped``.
    """
    buffers: list[slice] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < LEAST_MAPPED:
            return True
        file.write(bytes(-file.tell() % _ALIGNMENT))
        buffers.append(slice(file.tell(), file.tell() + data.nbytes))
        file.write(data)
        return False

    pickled = dumps(value, stays_in_pickle if to_be_mapped else None)
    position = Position(file.tell(), tuple(buffers))
    file.write(pickled)
    file.flush()  # a fork must inherit no buffer
    return position


def read(file: IO[bytes], position: Position) -> Any:
    """Return a new copy of the value. Writing to it changes neither the file nor another copy."""
    buffers = []
    if position.buffers:
        contents = memoryview(mmap.mmap(file.fileno(), position.pickle, access=mmap.ACCESS_COPY))
        buffers = [contents[span] for span in position.buffers]
    file.seek(position.pickle)
    with private_dispatcher.unobserved():
        return pickle.load(file, buffers=buffers)


def snapshot(tensors: weights.Tensors, folder: Path) -> weights.Tensors:
    """Return copies of the tensors. Large ones are kept in a nameless file in this folder until they are read."""
    with private_dispatcher.unobserved():
        if all(tensor.numel() * tensor.element_size() < LEAST_MAPPED for tensor in tensors.values()):
            return {name: tensor.clone() for name, tensor in tensors.items()}
    with tempfile.TemporaryFile(dir=folder) as file:
        return read(file, append(file, dict(tensors), to_be_mapped=True))
