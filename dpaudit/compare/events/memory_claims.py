"""Keeps this process's claim of memory up to date as the script builds its models and optimizers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Adam, AdamW, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dpaudit.compare import capacity
from dpaudit.compare.folder import Folder
from dpaudit.core import guard, taps
from dpaudit.core.session import Session
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dtensor as private_dtensor
from dpaudit.core.torch_private import tensors as private_tensors

_RECOUNTED_EVERY = 2**26  # bytes of new parameters
_WHAT = "whether the comparison fits in this machine's memory"


def _host_storages(parameters: Iterable[Tensor]) -> list[UntypedStorage]:
    """Return the storages in the host's memory of these parameters, or of this rank's shards of them."""
    parts = filter(private_tensors.has_readable_values, map(private_dtensor.local_part, parameters))
    return [part.untyped_storage() for part in parts if part.is_cpu]


class _Claim:
    def __init__(self, folder: Folder, session: Session) -> None:
        self._folder, self._session = folder, session
        # For each storage, how many of its size there will be. torch cannot swap a parameter that has a weak reference.
        self._copies = WeakIdKeyDictionary()
        self._uncounted = 0  # bytes

    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None:
            self._note([parameter], copies=1)

    def on_group(self, method: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Count a gradient beside each parameter that is trained, and Adam's two averages."""
        method(*args, **kwargs)
        parameters = optimizer.param_groups[-1]["params"]
        self._note(parameters, copies=1)
        trained = (parameter for parameter in parameters if parameter.requires_grad and not _is_view(parameter))
        self._note(trained, copies=4 if type(optimizer) in (Adam, AdamW) else 2)

    def _note(self, parameters: Iterable[Tensor], copies: int) -> None:
        with guard.guarded(_WHAT, self._session.note), private_dispatcher.unobserved():
            for storage in _host_storages(parameters):
                self._copies[storage] = max(copies, self._copies.get(storage, 0))
                self._uncounted += copies * storage.nbytes()
            if self._uncounted >= _RECOUNTED_EVERY:
                self._uncounted = 0
                capacity.claim(self._folder, sum(storage.nbytes() * count for storage, count in self._copies.items()))


def _is_view(parameter: Tensor) -> bool:
    """Return whether it is only a part of its storage, as a rank's shard of a flat buffer is under ZeRO."""
    return any(storage.nbytes() > parameter.nbytes for storage in _host_storages([parameter]))


@contextmanager
def claiming_memory(folder: Folder, session: Session) -> Iterator[None]:
    """Tell the command, during the block, the least memory in which this process can train."""
    claim = _Claim(folder, session)
    with (
        register_module_parameter_registration_hook(claim.on_parameter),
        taps.tap(Optimizer, "add_param_group", claim.on_group),
    ):
        yield
