"""Keeps virtual devices through ``torch.save``, ``torch.load`` and pickle.

A checkpoint names the backing device, so plain torch loads it. One more record in its archive, which torch ignores,
says which virtual GPU each storage was on.
"""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import UntypedStorage, serialization

from dpaudit.core import frames
from dpaudit.core.torch_private import jit as private_jit
from dpaudit.core.torch_private import lookup
from dpaudit.core.torch_private import serialization as private_serialization
from dpaudit.core.torch_private import tensors as private_tensors
from dpaudit.virtual.machine import EmulatedCall, Machine, seen_by_this_thread
from dpaudit.virtual.tags import HOST, DeviceTag, set_tag, tag_on

__tracebackhide__ = True

_RECORD = "virtual_devices.json"
_TRAILER = b"on virtual GPU "

_written: ContextVar[dict[int, Any]] = ContextVar("written")  # storages, in the order that loading will meet them
_to_read: ContextVar[dict[str, list[int | None]]] = ContextVar("to_read")


def _storage_group(storage: Any) -> str:
    """Return which list a storage is counted in. Some torch releases restore an empty one anew for each tensor."""
    return "filled" if storage.nbytes() else "empty"


def _write(machine: Machine, original: Any, obj: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
    """Write a checkpoint's archive, and add the record of its storages' devices."""
    storages: dict[int, Any] = {}
    token = _written.set(storages)
    try:
        original(obj, archive, *args, **kwargs)
    finally:
        _written.reset(token)
    indices = defaultdict(list)
    for storage in storages.values():
        indices[_storage_group(storage)].append((tag_on(storage) or HOST).index)
    record = json.dumps(indices).encode()
    archive.write_record(_RECORD, record, len(record))


def _save(machine: Machine, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Run ``torch.save``, and append the GPU's index if pickle is saving a single storage.

    pickle uses torch's old format, which has no records but ignores what follows it.
    """
    original(obj, f, *args, **kwargs)
    is_pickled = torch.is_storage(obj) and frames.caller().f_code.co_name == "__reduce__"
    if is_pickled and (index := (tag_on(private_tensors.untyped(obj)) or HOST).index) is not None:
        f.write(_TRAILER + bytes([index]))


def _unpickle(machine: Machine, original: Any, data: bytes) -> Any:
    """Return an unpickled storage, tagged with the GPU whose index ``_save`` appended."""
    if not data.endswith(_TRAILER, 0, -1):
        return original(data)

    def to_backing(read: Any, location: str) -> Any:
        return read.to(device=machine.backing)

    with seen_by_this_thread(None):  # the pickle names the backing device, which may be a real cuda:0
        storage = torch.load(io.BytesIO(data), to_backing, weights_only=False)
    machine.place(private_tensors.untyped(storage), data[-1], "unpickled")
    return storage


def _note_storage(machine: Machine, original: Any, storage: Any) -> str:
    """Remember a storage that is being written, and return its real location."""
    _written.get({})[id(storage)] = storage
    return original(storage)


def _read(machine: Machine, original: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
    """Load a checkpoint's archive with its record of devices at hand, and return what was saved."""
    token = _to_read.set(json.loads(archive.get_record(_RECORD)) if archive.has_record(_RECORD) else {})
    try:
        return original(archive, *args, **kwargs)
    finally:
        _to_read.reset(token)


def _restorer(machine: Machine, original: Any, map_location: Any) -> Any:
    """Return torch's function that applies ``map_location``, made to see each storage's virtual device."""
    restore = original(map_location)
    indices = {group: iter(saved) for group, saved in _to_read.get({}).items()}

    def restore_as_saved(storage: Any, location: str) -> Any:
        index = next(indices.get(_storage_group(storage), iter(())), None)
        restored = restore(storage, location if index is None else f"cuda:{index}")
        if tag_on(restored) is None and restored.device.type == "cpu":
            set_tag(restored, DeviceTag(None, frames.current_site()))
        return restored

    return restore_as_saved


def _storage_to(machine: Machine, original: Any, storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
    """Emulate ``UntypedStorage.to``, and return the storage on that device."""
    index = machine.index_of(device)
    if index is None:
        return original(storage, device=device, non_blocking=non_blocking)
    if (tag_on(storage) or HOST).index == index:
        return storage
    with seen_by_this_thread(None):
        moved = UntypedStorage(storage.nbytes(), device=machine.backing).copy_(storage)
    machine.place(moved, index, "named" if _to_read.get(None) is None else "loaded")
    return moved


def _storage_cuda(machine: Machine, original: Any, storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return _storage_to(machine, None, storage, device=device)


def _save_script(machine: Machine, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Save a TorchScript module, with its virtual GPU in an extra file."""
    index = next((machine.tag_of(tensor).index for tensor in private_jit.script_state(module)), None)
    kwargs["_extra_files"] = {**kwargs.get("_extra_files", {}), _RECORD: json.dumps(index)}
    return original(module, *args, **kwargs)


def _load_script(
    machine: Machine, original: Any, f: Any, map_location: Any = None, _extra_files: Any = None, **kwargs: Any
) -> Any:
    """Return a loaded TorchScript module, on ``map_location`` or on the virtual GPU that it was saved from."""
    if map_location is not None and machine.index_of(map_location) is None:
        return original(f, map_location, _extra_files, **kwargs)
    files = {**(_extra_files or {}), _RECORD: ""}
    module = original(f, None if map_location is None else "cpu", files, **kwargs)
    saved_on = json.loads(files.pop(_RECORD) or "null")
    (_extra_files or {}).update(files)
    device = saved_on if map_location is None else map_location
    return module if device is None else module.to(device)


def emulated_calls() -> Iterator[EmulatedCall]:
    """Yield the emulations of saving and loading."""
    yield torch, "save", _save
    yield *private_serialization.UNPICKLE_STORAGE, _unpickle
    yield *private_serialization.WRITE_CHECKPOINT, _write
    yield serialization, "location_tag", _note_storage
    yield *private_serialization.READ_CHECKPOINT, _read
    yield *private_serialization.LOCATION_RESTORER, _restorer
    yield UntypedStorage, "to", _storage_to
    yield UntypedStorage, "cuda", _storage_cuda
    yield lookup.find("torch.jit"), "load", _load_script
    yield from ((owner, name, _save_script) for owner, name in private_jit.SCRIPT_SAVES)
