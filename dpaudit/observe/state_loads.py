"""Observes calls of ``nn.Module.load_state_dict``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from dpaudit.core import taps
from dpaudit.core.patches import patched

__tracebackhide__ = True


class StateLoad(NamedTuple):
    """A finished call of ``load_state_dict``. It has either ``keys`` or an ``error``."""

    module: nn.Module
    state_dict: Any
    keys: Any = None  # what torch returned, with its missing_keys and unexpected_keys
    error: RuntimeError | None = None  # torch raises it after loading the tensors that fit


def observing_state_loads(listener: Callable[[StateLoad], object]) -> patched:
    """Return a block that tells ``listener`` of each load. Blocks with the same listener tell it once."""
    return taps.tap(nn.Module, "load_state_dict", _Observer(listener))


@dataclass(frozen=True)
class _Observer:
    """A dataclass, so that the taps for one listener are equal."""

    listener: Callable[[StateLoad], object]

    def __call__(self, load: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        state_dict = args[0] if args else kwargs.get("state_dict")
        try:
            keys = load(*args, **kwargs)
        except RuntimeError as error:
            self.listener(StateLoad(module, state_dict, error=error))
            raise
        self.listener(StateLoad(module, state_dict, keys))
        return keys
