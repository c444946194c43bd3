"""Steps of optimizers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dpaudit.core import taps
from dpaudit.core.torch_private import distributed as private

StepListener = Callable[[Optimizer], object]


@contextmanager
def observing_optimizers(before: StepListener, after: StepListener, *, await_closure: bool = False) -> Iterator[None]:
    """Call ``before`` and ``after`` around each step. A step that is taken inside another is part of that one.

    A step that is given a closure, as Lightning's are, computes its gradients inside. With ``await_closure``,
    ``before`` is called when the closure first returns.
    """

    @private.never_compiled
    def began(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if taps.is_paused() or private.in_nested_step():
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

    @private.never_compiled
    def ended(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (taps.is_paused() or private.in_nested_step()):
            after(optimizer)

    with register_optimizer_step_pre_hook(began), register_optimizer_step_post_hook(ended):
        yield
