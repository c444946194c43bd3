"""Deterministic replacements for torch's random functions, which do not depend on a sample's place in the batch.

``NOISY_LAYERS`` switches dropout and its like off. ``SAMPLERS`` gives every element of a random tensor the value that
belongs to one fixed uniform draw: ``MIDDLE``, or ``LOW`` and ``HIGH`` to reach the other branches.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpaudit.core.torch_private.operators import sample_dirichlet, standard_gamma

Launch = Callable[..., Any]
FixedDraw = Callable[[Launch, Sequence[Any], dict[str, Any], float], Any]  # the last is the uniform draw

# Just off the middle, so that a comparison with 0.5 is decided and the likelier branch is taken.
MIDDLE = 0.53
LOW, HIGH = 0.001, 0.999  # for the other branches


def _argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _with_argument(position: int, name: str, value: Any) -> FixedDraw:
    """Return a replacement that calls the function with one argument overridden."""

    def fixed(call: Launch, args: Sequence[Any], kwargs: dict[str, Any], draw: float) -> Any:
        if len(args) > position:
            return call(*args[:position], value, *args[position + 1 :], **kwargs)
        return call(*args, **{**kwargs, name: value})

    return fixed


def _recurrent(call: Launch, args: Sequence[Any], kwargs: dict[str, Any], draw: float) -> Any:
    # Dropout is the only float, and its position depends on whether the input is packed.
    return call(*(0.0 if isinstance(value, float) else value for value in args), **kwargs)


def _with_typical_value(typical: Callable[[Tensor, Callable[..., Any], float], Any]) -> FixedDraw:
    """Return a replacement that lets torch check the arguments and make the tensor, then overwrites the draw."""

    def fixed(call: Launch, args: Sequence[Any], kwargs: dict[str, Any], draw: float) -> Any:
        tensors = [value for value in args if isinstance(value, Tensor)]
        generators = [kwargs.get("generator") or torch.default_generator]
        generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        states = [generator.get_state() for generator in generators]
        before = [tensor.clone() for tensor in tensors[:1]]
        result = call(*args, **kwargs)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        argument = [before[0] if before and value is tensors[0] else value for value in args]
        value = typical(result, lambda *where: _argument(argument, kwargs, *where), draw)
        result.data.copy_(torch.as_tensor(value, device=result.device).detach())
        return result

    return fixed


def _integer(first: int) -> Callable[[Tensor, Callable[..., Any], float], int]:
    """Return the typical value of ``randint``, whose bounds start at the position ``first``."""

    def typical(result: Tensor, argument: Callable[..., Any], draw: float) -> int:
        bounds = [
            int(value)
            for value in (argument(first, "low"), argument(first + 1, "high"))
            if np.ndim(value) == 0 and value is not None
        ]
        low, high = [0, 0, *bounds][-2:]
        return low + int(draw * (high - low))

    return typical


def _likeliest(result: Tensor, argument: Callable[..., Any], draw: float) -> Tensor:
    """Return the most probable categories, in place of a draw of ``multinomial``."""
    order = argument(0, "input").sort(dim=-1, descending=True, stable=True).indices
    if draw == LOW and result.shape[-1] == 1:  # the unlikeliest that can be drawn
        return order.gather(-1, (argument(0, "input") > 0).sum(-1, keepdim=True) - 1)
    return order[..., : 1 if argument(2, "replacement") else result.shape[-1]]


def _normal(draw: float) -> float:
    return 0.37 if draw == MIDDLE else NormalDist().inv_cdf(draw)  # far enough from 0 for the noise to show


def _threshold(draw: float) -> float:
    return 0.5 if draw == MIDDLE else draw


def _bernoulli(result: Tensor, argument: Callable[..., Any], draw: float) -> Any:
    return argument(1, "p", argument(0, "input")) >= _threshold(draw)


def _gumbel(call: Launch, args: Sequence[Any], kwargs: dict[str, Any], draw: float) -> Any:
    logits, axis = args[0], kwargs["dim"]
    soft = (logits / kwargs["tau"]).softmax(axis)
    hard = torch.zeros_like(soft).scatter_(axis, soft.argmax(axis, keepdim=True), 1.0)
    return hard - soft.detach() + soft if kwargs["hard"] else soft


def _each(namespace: Any, names: str, fixed: FixedDraw) -> dict[Any, FixedDraw]:
    """Return table rows that give the named functions the same replacement."""
    return {getattr(namespace, name): fixed for name in names.split()}


NOISY_LAYERS: dict[Any, FixedDraw] = {
    **_each(
        F,
        "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout",
        _with_argument(2, "training", False),
    ),
    **_each(
        torch, "dropout dropout_ feature_dropout alpha_dropout feature_alpha_dropout", _with_argument(2, "train", False)
    ),
    **_each(torch, "lstm gru rnn_tanh rnn_relu", _recurrent),
    F.scaled_dot_product_attention: _with_argument(4, "dropout_p", 0.0),
    F.multi_head_attention_forward: _with_argument(10, "dropout_p", 0.0),
    F.rrelu: _with_argument(3, "training", False),
    F.gumbel_softmax: _gumbel,
}
SAMPLERS: dict[Any, FixedDraw] = {
    **_each(torch, "rand rand_like", _with_typical_value(lambda result, argument, draw: draw)),
    **_each(torch, "randn randn_like", _with_typical_value(lambda result, argument, draw: _normal(draw))),
    torch.randint: _with_typical_value(_integer(0)),
    torch.randint_like: _with_typical_value(_integer(1)),
    torch.randperm: _with_typical_value(lambda result, argument, draw: torch.arange(len(result)).roll(1)),
    torch.poisson: _with_typical_value(lambda result, argument, draw: argument(0, "input").round()),
    torch.normal: _with_typical_value(
        lambda result, argument, draw: argument(0, "mean", 0.0) + _normal(draw) * argument(1, "std", 1.0)
    ),
    Tensor.normal_: _with_typical_value(
        lambda result, argument, draw: argument(1, "mean", 0.0) + _normal(draw) * argument(2, "std", 1.0)
    ),
    Tensor.uniform_: _with_typical_value(
        lambda result, argument, draw: (1 - draw) * argument(1, "from", 0) + draw * argument(2, "to", 1)
    ),
    Tensor.exponential_: _with_typical_value(lambda result, argument, draw: 1 / argument(1, "lambd", 1.0)),
    Tensor.cauchy_: _with_typical_value(
        lambda result, argument, draw: argument(1, "median", 0.0) + _normal(draw) * argument(2, "sigma", 1.0)
    ),
    Tensor.log_normal_: _with_typical_value(
        lambda result, argument, draw: math.exp(argument(1, "mean", 1.0) + _normal(draw) * argument(2, "std", 2.0))
    ),
    Tensor.geometric_: _with_typical_value(lambda result, argument, draw: round(1 / argument(1, "p"))),
    torch.binomial: _with_typical_value(
        lambda result, argument, draw: (argument(0, "count") * argument(1, "prob")).round()
    ),
    standard_gamma: _with_typical_value(lambda result, argument, draw: argument(0, "input")),
    sample_dirichlet: _with_typical_value(
        lambda result, argument, draw: argument(0, "input") / argument(0, "input").sum(-1, keepdim=True)
    ),
    Tensor.bernoulli_: _with_typical_value(lambda result, argument, draw: argument(1, "p", 0.5) >= _threshold(draw)),
    **{func: _with_typical_value(_bernoulli) for func in (torch.bernoulli, Tensor.bernoulli)},
    **{func: _with_typical_value(_likeliest) for func in (torch.multinomial, Tensor.multinomial)},
}


# Masks and choices are made from these, so that another draw may let other values through.
COINS = {
    torch.rand,
    torch.rand_like,
    torch.randint,
    torch.randint_like,
    torch.bernoulli,
    Tensor.bernoulli,
    Tensor.bernoulli_,
    Tensor.uniform_,
    torch.multinomial,
    Tensor.multinomial,
}
