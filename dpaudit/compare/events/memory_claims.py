"""Keeps this process's claim of memory up to date as the script builds its models and optimizers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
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


def _host_bytes(parameters: Iterable[Tensor]) -> int:
    """Return the bytes that these parameters, or this rank's shards of them, take in the host's memory."""
    parts = filter(private_tensors.has_readable_values, map(private_dtensor.local_part, parameters))
    storages = [part.untyped_storage() for part in parts if part.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class _Claim:
    def __init__(self, folder: Folder, session: Session) -> None:
        self._folder, self._session = folder, session
        self._copies = WeakIdKeyDictionary()  # for each parameter, how many tensors of its size there will be
        self._uncounted = 0  # bytes

    def on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if parameter is not None and parameter not in self._copies:
            self._note([parameter], copies=1)

    def on_group(self, method: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """Count a gradient beside each parameter that is trained, and Adam's two averages."""
        method(*args, **kwargs)
        parameters = optimizer.param_groups[-1]["params"]
        self._note((parameter for parameter in parameters if not parameter.requires_grad), copies=1)
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        self._note(trained, copies=4 if type(optimizer) in (Adam, AdamW) else 2)

    def _note(self, parameters: Iterable[Tensor], copies: int) -> None:
        with guard.guarded(_WHAT, self._session.note), private_dispatcher.unobserved():
            parameters = list(parameters)
            for parameter in parameters:
                self._copies[parameter] = copies
            self._uncounted += copies * _host_bytes(parameters)
            if self._uncounted >= _RECOUNTED_EVERY:
                self._uncounted, known = 0, list(self._copies.items())
                by_copy = ([parameter for parameter, count in known if count > index] for index in range(4))
                capacity.claim(self._folder, sum(map(_host_bytes, by_copy)))


@contextmanager
def claiming_memory(folder: Folder, session: Session) -> Iterator[None]:
    """Tell the command, during the block, the least memory in which this process can train."""
    claim = _Claim(folder, session)
    with (
        register_module_parameter_registration_hook(claim.on_parameter),
        taps.tap(Optimizer, "add_param_group", claim.on_group),
    ):
        yield
