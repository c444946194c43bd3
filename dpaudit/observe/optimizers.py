"""Observes optimizer steps and gradient clipping, and reads an optimizer's hyperparameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any
from weakref import ref

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dpaudit.core import taps
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import dispatcher as private_dispatcher
from dpaudit.core.torch_private import dynamo as private_dynamo
from dpaudit.core.torch_private import optim as private_optim

StepListener = Callable[[Optimizer], object]
Hyperparameters = dict[tuple[int, str], float]  # by parameter group and name, such as (0, "lr") or (0, "betas[1]")

HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "betas")  # those that schedulers change


def hyperparameters(optimizer: Optimizer) -> Hyperparameters:
    """Return the current values of ``HYPERPARAMETERS`` in each parameter group, as floats."""
    values: Hyperparameters = {}
    for number, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if name not in HYPERPARAMETERS or value is None:
                continue
            parts = {f"betas[{index}]": beta for index, beta in enumerate(value)} if name == "betas" else {name: value}
            values |= {(number, key): float(part) for key, part in parts.items() if isinstance(part, Real | Tensor)}
    return values


def skips_step(optimizer: Optimizer) -> bool:
    """Return whether this call of ``step`` changes nothing: a fused optimizer is called also after an overflow."""
    with private_dispatcher.unobserved():
        return isinstance(found_inf := getattr(optimizer, "found_inf", None), Tensor) and bool(found_inf.item())


class StepParts:
    """Recognises a step that is taken in parts: DeepSpeed calls the optimizer once for each parameter group."""

    def __init__(self) -> None:
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._stepped: dict[int, ref[Tensor]] = {}  # in the parts so far, by id

    def continues(self, optimizer: Optimizer) -> bool:
        """Note a call of ``step``, and return whether it goes on with the last, on other tensors."""
        tensors = {id(tensor): ref(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        is_alive = all(tensor() is not None for tensor in self._stepped.values())
        continues = optimizer is self._optimizer() and is_alive and self._stepped.keys().isdisjoint(tensors)
        continues &= bool(tensors and self._stepped)
        self._optimizer, self._stepped = ref(optimizer), self._stepped | tensors if continues else tensors
        return continues


@contextmanager
def observing_optimizers(before: StepListener, after: StepListener, *, await_closure: bool = False) -> Iterator[None]:
    """Call ``before`` and ``after`` around each step. A step that is taken inside another is part of that one.

    A step that is given a closure, as Lightning's are, computes its gradients inside. With ``await_closure``,
    ``before`` is called when the closure first returns.
    """

    @private_dynamo.never_compiled
    def began(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if taps.is_paused() or private_optim.in_nested_step():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not (await_closure and callable(closure)):
            before(optimizer)
            return None
        pending = [optimizer]

        def evaluate(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            if pending:
                before(pending.pop())
            return loss

        return ((optimizer, evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": evaluate})

    @private_dynamo.never_compiled
    def ended(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (taps.is_paused() or private_optim.in_nested_step()):
            after(optimizer)

    with register_optimizer_step_pre_hook(began), register_optimizer_step_post_hook(ended):
        yield


def observing_clipping(listener: Callable[[list[Tensor], float, Tensor], object]) -> patched:
    """Tell ``listener`` the parameters, the limit and the total norm of each ``clip_grad_norm_``."""

    def clipping(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kwargs: Any) -> None:
        if isinstance(parameters, list) and not taps.is_paused():
            listener(parameters, max_norm, total_norm)

    return patched([Patch(*private_optim.CLIP_GRADIENTS, notifying(clipping))])
