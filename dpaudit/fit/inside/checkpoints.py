"""Loads and saves checkpoints of any size without reading or writing their large tensors.

Files are mapped and never read. A blank is saved as a hole, which takes no space on the disk and reads as zeros.
"""

import json
import os
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from dpaudit.core import frames
from dpaudit.core.imports import Row
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch
from dpaudit.core.torch_private import memory as private_memory
from dpaudit.core.torch_private import serialization as private_serialization
from dpaudit.core.torch_private.modes import no_dispatch_modes, no_function_modes
from dpaudit.fit.inside import blanks
from dpaudit.fit.inside.ledger import Ledger, entry_of
from dpaudit.virtual.machine import EmulatedCall, Machine
from dpaudit.virtual.tags import DeviceTag, set_tag

__tracebackhide__ = True

_mapped_files: list[range] = []  # their addresses
_mapped_paths: set[str] = set()


def is_from_file(tensor: Tensor) -> bool:
    """Return whether a tensor lies in a checkpoint that was mapped into memory."""
    return not tensor.untyped_storage().resizable() and any(tensor.data_ptr() in span for span in _mapped_files)


def _note_mapping(storage: UntypedStorage, *args: Any, **kwargs: Any) -> None:
    _mapped_files.append(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))


def _load(machine: Machine, original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    """Run ``torch.load`` with ``mmap=True`` wherever that is possible."""
    if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
        f, kwargs = os.fspath(f), {**kwargs, "mmap": True}
        _mapped_paths.add(os.path.realpath(f))
    return original(f, *args, **kwargs)


def _save(machine: Machine, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Run ``torch.save``. A file that is mapped is replaced, since to read a page that was cut off kills a process."""
    if isinstance(f, str | os.PathLike) and (path := os.path.realpath(f)) in _mapped_paths and os.path.exists(path):
        os.unlink(path)
    original(obj, f, *args, **kwargs)


def _storage_to(machine: Machine, original: Any, storage: Any, device: Any = None, **options: Any) -> Any:
    """Emulate ``UntypedStorage.to`` and ``cuda``, by which ``map_location`` moves a checkpoint to a GPU."""
    if (index := machine.index_of(device)) is None:
        return original(storage, device=device, **options)
    with no_function_modes():
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        # The dtype is not known here, so a large storage is taken to hold floats.
        is_large = not blanks.is_small(storage.nbytes() // 8, torch.float32) and not storage.nbytes() % 2
    moved = machine.move(data.view(torch.float16) if is_large else data, index).untyped_storage()
    set_tag(moved, DeviceTag(index, frames.current_site()))
    return moved


def _is_unwritten(storage: Any) -> bool:
    entry = entry_of(storage)
    return entry is not None and entry.is_made_up and not blanks.is_small(entry.block.size // 4, torch.float32)


class _ArchiveWithHoles:
    """A checkpoint's archive that leaves out the data of blanks."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        if not (_is_unwritten(data) and private_memory.write_empty_record(self._archive, name, size)):
            self._archive.write_record(name, data, size)


def _write(machine: Machine, original: Any, obj: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
    original(obj, _ArchiveWithHoles(archive), *args, **kwargs)


def _safetensors_with_holes(original: Any) -> Any:
    """Return a ``safetensors.torch.save_file`` that writes the header, and the data of the small tensors."""

    def save_file(tensors: dict[str, Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
        from safetensors.torch import save  # type: ignore[import-not-found,unused-ignore]

        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        data, end = {}, 0
        with no_function_modes(), no_dispatch_modes():
            for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
                is_hole = _is_unwritten(tensor.untyped_storage()) or is_from_file(tensor)
                alone = save({"": tensor.new_empty(0) if is_hole else tensor.detach().clone()})
                length = int.from_bytes(alone[:8], "little")
                dtype, data[end] = json.loads(alone[8 : 8 + length])[""]["dtype"], alone[8 + length :]
                header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
                end += tensor.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            start = file.write(len(text).to_bytes(8, "little") + text)
            for offset, content in data.items():
                file.seek(start + offset)
                file.write(content)
            file.truncate(start + end)

    return save_file


def _skipping_distributed(original: Any, *, makes_folder: bool) -> Any:
    """Return a save or load of torch.distributed.checkpoint that does nothing: shards go straight to the host."""

    def skip(state_dict: Any, *args: Any, **kwargs: Any) -> None:
        storage = args[0] if args else kwargs.get("storage_writer")
        if makes_folder and (path := getattr(storage, "path", None)):
            os.makedirs(path, exist_ok=True)

    return skip


def resizing_patches(ledger: Ledger) -> Iterator[Patch]:
    """Yield patches that follow ``UntypedStorage.resize_``, by which FSDP frees weights where no mode sees it.

    A blank keeps its pages, and only says that it has the new size.
    """

    def resizing(original: Any) -> Any:
        def resize(storage: Any, size: int) -> Any:
            if (entry := entry_of(storage)) is not None and size != entry.block.size:
                ledger.resize(entry, size)
                entry.is_made_up = True
            fits = blanks.is_blank(storage) and size <= private_memory.mapped_bytes(storage)
            return storage if fits else original(storage, size)

        return resize

    def measuring(original: Any) -> Any:
        def size(storage: Any) -> int:
            entry = entry_of(storage) if blanks.is_blank(storage) else None
            return original(storage) if entry is None else entry.block.size

        return size

    yield Patch(UntypedStorage, "resize_", resizing)
    yield from (Patch(UntypedStorage, name, measuring) for name in ("size", "nbytes"))


def patches() -> Iterator[Patch]:
    """Yield the patch that notes which memory is a file's."""
    noting = notifying(after=_note_mapping)
    yield Patch(UntypedStorage, "from_file", lambda original: staticmethod(noting(original)), is_class=True)


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations of loading and saving, which go over those of the virtual GPUs."""
    yield torch, "load", _load
    yield torch, "save", _save
    yield from ((UntypedStorage, name, _storage_to) for name in ("to", "cuda"))
    yield *private_serialization.WRITE_CHECKPOINT, _write


def rows() -> Iterator[Row]:
    """Yield the patches of modules that the script may import."""
    yield "safetensors.torch", "save_file", _safetensors_with_holes
    yield *private_memory.WRITE_DISTRIBUTED_CHECKPOINT, partial(_skipping_distributed, makes_folder=True)
    yield *private_memory.READ_DISTRIBUTED_CHECKPOINT, partial(_skipping_distributed, makes_folder=False)
