"""Takes the steps of apex's fused optimizers with torch's. The names and defaults of the arguments are apex's."""

from collections.abc import Callable
from typing import Any

import torch

from dpaudit.virtual import fused_adam
from dpaudit.virtual.machine import cannot_emulate
from dpaudit.virtual.stand_ins import StandIn

__tracebackhide__ = True


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or Adam if ``adam_w_mode`` is off."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad or master_weights:
            raise cannot_emulate("apex's FusedAdam with amsgrad or master_weights")
        settings = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**settings, "weight_decay": weight_decay})
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        StandIn("apex's FusedAdam", "torch's AdamW" if self.adam_w_mode else "torch's Adam").note()
        loss = closure() if closure else None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1  # apex counts for a group, and torch for a parameter
            settings = [group[name] for name in ("step", "lr", "betas", "eps", "weight_decay", "bias_correction")]
            settings.append(self.adam_w_mode)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    moments = self._moment(parameter, "exp_avg"), self._moment(parameter, "exp_avg_sq")
                    fused_adam.update((parameter.grad, parameter, *moments), *settings)
        return loss

    def _moment(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        if name not in self.state[parameter]:
            self.state[parameter][name] = torch.zeros_like(parameter, dtype=torch.float32)
        return self.state[parameter][name]


class FusedSGD(torch.optim.SGD):
    """SGD, whose gradients are zeroed and kept unless ``set_grad_none`` is on."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if wd_after_momentum:
            raise cannot_emulate("apex's FusedSGD with wd_after_momentum")
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        StandIn("apex's FusedSGD", "torch's SGD").note()
        return super().step(closure)


_OPTIMIZERS = {"FusedAdam": FusedAdam, "FusedSGD": FusedSGD}
MODULES: dict[str, dict[str, Any]] = {
    "apex": {},
    "apex.optimizers": _OPTIMIZERS,
    "apex.optimizers.fused_adam": {"FusedAdam": FusedAdam},
    "apex.optimizers.fused_sgd": {"FusedSGD": FusedSGD},
}
