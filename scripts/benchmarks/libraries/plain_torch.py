"""What nn.DataParallel computes, written out for the CPU in plain torch. Nothing here imports dpaudit."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_CONSTANTS = {"bernoulli": 1.0, "rand": 0.6, "uniform": 0.99, "randn": 0.3, "normal": 0.3, "exponential": 1.0}


class ConstantDraws(TorchDispatchMode):
    """Gives every random draw one value, so that a sample gets the same in a chunk as in the whole batch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        if name == "randperm":
            return result.copy_(torch.arange(len(result)))
        return result.fill_(_CONSTANTS[name]) if name in _CONSTANTS else result


class OperationFacts(TorchDispatchMode):
    """Notes the rules of the operation checks that a forward gives a reason for."""

    def __init__(self) -> None:
        super().__init__()
        self.rules: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("sort", "topk") and len(args[0].unique()) < args[0].numel():
            self.rules.add("unspecified-order")
        if name == "_to_copy" and not result.is_floating_point() and not args[0].isfinite().all():
            self.rules.add("invalid-value")
        return result


def steady(model: nn.Module) -> nn.Module:
    """Return a copy without NumPy's masks and with batch norm on running statistics."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
        if hasattr(getattr(module, "config", None), "apply_spec_augment"):
            module.config.apply_spec_augment = False
    return twin


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of everything in nested tuples, lists and dicts."""
    if isinstance(value, Mapping | tuple | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(child, f"{path}[{key!r}]")
    else:
        yield path, value


def tensors(output: Any) -> dict[str, Tensor]:
    """Return an output's tensors by path."""
    if hasattr(output, "to_tuple"):  # a dataclass that is also a dict, with None for what is missing
        output = {key: value for key, value in output.items() if value is not None}
    return {path: value for path, value in leaves(output, "output") if isinstance(value, Tensor)}


def scatter(value: Any, count: int) -> list[Any]:
    """Return the chunks of a value, as torch cuts them."""
    if isinstance(value, Tensor):
        return list(value.chunk(count))
    if isinstance(value, dict) and value:
        return [dict(items) for items in zip(*(scatter(item, count) for item in value.items()), strict=False)]
    if isinstance(value, tuple | list) and value:
        return [type(value)(items) for items in zip(*(scatter(item, count) for item in value), strict=False)]
    return [value] * count


def samples(value: Any, larger: Any, rows: slice) -> Any:
    """Return some samples of a batch. Its batch axes are those that are longer in a ``larger`` batch."""
    if isinstance(value, Tensor):
        axes = [axis for axis in range(value.dim()) if value.shape[axis] != larger.shape[axis]]
        return value[(slice(None),) * axes[0] + (rows,)] if axes else value
    if isinstance(value, dict):
        return {key: samples(item, larger[key], rows) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    if len(value) != len(larger):
        return value[rows]
    return type(value)(samples(*pair, rows) for pair in zip(value, larger, strict=True))


def replicate(module: nn.Module) -> nn.Module:
    """Return a shallow copy whose weights are plain attributes, as a replica's are."""
    replica: Any = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate(child)
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.view_as(weight))
    return replica


def gather(outputs: Sequence[Any]) -> Any:
    """Return the replicas' outputs joined as torch joins them."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return torch.cat(outputs) if first.dim() else torch.stack(outputs)
    if first is None:
        return None
    if isinstance(first, dict):
        return type(first)((key, gather([output[key] for output in outputs])) for key in first)
    return type(first)(map(gather, zip(*outputs, strict=False)))


def is_close(actual: Tensor | None, expected: Tensor, scale: float = 0.0) -> bool:
    """Return whether two tensors agree to a thousandth of the expected one's norm plus ``scale``."""
    if actual is None or actual.shape != expected.shape:
        return False
    actual, expected = (tensor.detach().cpu().double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return float((actual - expected).norm()) <= 1e-3 * (float(expected.norm()) + scale)


class Outcome(NamedTuple):
    """A call's output tensors, or the error that it raised."""

    tensors: dict[str, Tensor]
    error: str = ""


def outcome(call: Callable[[], Any]) -> Outcome:
    """Run a call with constant draws, and return what came of it."""
    try:
        with ConstantDraws():
            return Outcome(tensors(call()))
    except Exception as error:
        return Outcome({}, f"{type(error).__name__}: {error}"[:200])


def gradients(model: nn.Module, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the weights' gradients for a loss in which every element of the outputs has another factor."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    terms = [
        (output.cpu() * torch.arange(output.numel()).cos().view(output.shape)).sum()
        for output in outputs
        if output.requires_grad
    ]
    if not terms or not weights:
        return []
    results = torch.autograd.grad(sum(terms), weights, retain_graph=True, materialize_grads=True)
    return [result.cpu() for result in results]


def same_gradients(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether all gradients agree. One far below the largest may be pure rounding."""
    scale = 1e-2 * max((float(gradient.norm()) for gradient in expected), default=0.0)
    return len(actual) == len(expected) and all(is_close(*pair, scale) for pair in zip(actual, expected, strict=True))
