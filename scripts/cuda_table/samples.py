"""Calls of torch's functions, as a function mode sees them, taken from the samples that torch tests itself with."""

import argparse
import itertools
import operator
import pickle
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dpaudit.core.torch_private.operators import FUNCTION_OWNERS
from dpaudit.virtual import operators

SAMPLES_READ, SAMPLES_KEPT, MOST_ELEMENTS = 60, 10, 20_000


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, Tensor)]

    def mapped(self, change: Any) -> "Call":
        return Call(*tree_map_only(Tensor, change, tuple(self)))


def names_of_functions() -> dict[Any, str]:
    names: dict[Any, str] = {}
    for prefix, owner in FUNCTION_OWNERS.items():
        for name in dir(owner):
            with suppress(Exception):
                func = getattr(owner, name)
                is_better = func not in names or (name == func.__name__ and names[func].startswith(prefix))
                if callable(func) and is_better:
                    names[func] = f"{prefix}.{name}"
    return names


class Recorder(TorchFunctionMode):
    """Keeps one call of each form. It looks inside Python functions, as the virtual GPUs do."""

    def __init__(self) -> None:
        super().__init__()
        self.names = names_of_functions()
        self.calls: dict[str, dict[str, Call]] = defaultdict(dict)
        self.opened: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(args, kwargs or {})
        if operators.is_composite(func) and func not in self.opened:
            self.opened.append(func)
            try:
                with self:
                    return operators.body_of(func)(*args, **call.kwargs)
            finally:
                self.opened.pop()
        kept = call.mapped(lambda tensor: tensor.detach().clone()) if func in self.names and is_plain(call) else None
        result = func(*args, **call.kwargs)
        if kept:
            self.calls[self.names[func]].setdefault(form_of(kept), kept)
        return result


def is_plain(call: Call) -> bool:
    """Empty tensors reach no kernel, and a call that names a device or a dtype says nothing about the others."""
    tensors = call.tensors()
    told = any(isinstance(leaf, torch.dtype | torch.device | torch.Generator) for leaf in tree_leaves(tuple(call)))
    usable = all(tensor.layout is torch.strided and 0 < tensor.numel() <= MOST_ELEMENTS for tensor in tensors)
    return bool(tensors) and usable and not told and call.kwargs.get("device") is None


def form_of(call: Call) -> str:
    def form(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.dim(), leaf.numel() > 1, leaf.dtype
        return leaf if isinstance(leaf, str | bool) else type(leaf)

    return str([list(call.kwargs), *map(form, tree_leaves(tuple(call)))])


def run_samples_of(info: Any, recorder: Recorder) -> None:
    dtypes = info.supported_dtypes("cpu")
    dtype = next((dtype for dtype in (torch.float32, torch.int64, torch.complex64) if dtype in dtypes), None)
    variants = [info.op, info.operator_variant, info.inplace_operator_variant]
    for named in (info, *info.aliases):
        variants += [named.op, named.method_variant, named.inplace_variant]
    with suppress(Exception):
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), SAMPLES_READ):
            for variant in dict.fromkeys(filter(None, variants)):
                with suppress(Exception):
                    first = tree_map_only(Tensor, torch.clone, sample.input)
                    with recorder:
                        variant(first, *sample.args, **sample.kwargs)


def run_further_samples(recorder: Recorder) -> None:
    """For functions and forms that torch has no samples of."""
    x, square, steps = torch.rand(2, 8), torch.rand(8, 8), torch.tensor([2, 1])
    mask, ones = x > 0.5, [torch.ones(1), torch.ones(1)]
    layers = [nn.LSTM(8, 2), nn.GRU(8, 2), nn.RNN(8, 2), nn.RNN(8, 2, nonlinearity="relu")]
    layers += [nn.LSTMCell(8, 2), nn.GRUCell(8, 2), nn.RNNCell(8, 2), nn.RNNCell(8, 2, nonlinearity="relu")]
    layers += [nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))]
    transforms = [getattr(torch.fft, name) for name in torch.fft.__all__ if "fft" in name and "freq" not in name]
    arithmetic = "add sub mul truediv floordiv mod pow matmul eq ne lt le gt ge iadd isub imul itruediv ipow imod"
    calls = [
        *((layer, x) for layer in layers),
        *((transform, square) for transform in transforms),  # half precision needs powers of two
        *((transform, square[:5, :5]) for transform in (torch.fft.irfft, torch.fft.hfft)),
        *((getattr(operator, name), square.clone(), square) for name in arithmetic.split()),
        *((getattr(operator, name), 2.0, square) for name in ("sub", "truediv", "pow")),
        *((getattr(operator, name), mask.clone(), mask) for name in ("and_", "or_", "xor", "iand", "ior", "ixor")),
        *((func, x.clone(), x) for func in (torch.result_type, torch.equal, Tensor.equal, Tensor.allclose)),
        *((func, x.clone(), x) for func in (Tensor.copy_, Tensor.set_, Tensor.is_same_size, Tensor.is_set_to)),
        (Tensor.apply_, x.clone(), abs),
        (Tensor.to_mkldnn, x),
        (Tensor.norm, x),
        (torch.tensor_split, square, steps),
        (Tensor.tensor_split, square, steps),
        (rnn.pad_sequence, [x, square]),
        (F.cross_entropy, x[0], steps[0]),
        (F.nll_loss, x[0], steps[0]),
        (torch._amp_foreach_non_finite_check_and_unscale_, [x.clone()], *ones),
    ]
    for func, *args in calls:
        with suppress(Exception), recorder:
            func(*args)


def spread(calls: dict[str, Call]) -> list[Call]:
    """A few of a function's calls, those with the most tensors among them, and the further samples."""
    every = list(calls.values())
    largest = sorted(every, key=lambda call: -sum(1 + (tensor.numel() > 1) for tensor in call.tensors()))
    chosen = [*largest[:3], *every[:2], *every[:: max(len(every) // (SAMPLES_KEPT // 2), 1)]]
    return list({id(call): call for call in chosen}.values())[:SAMPLES_KEPT]


def picklable(call: Call) -> bool:
    try:
        return bool(pickle.loads(pickle.dumps(tuple(call))))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def main() -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    path = parser.parse_args().samples
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    recorder = Recorder()
    run_further_samples(recorder)
    for info in op_db:
        run_samples_of(info, recorder)
    found = {name: list(map(tuple, filter(picklable, spread(calls)))) for name, calls in sorted(recorder.calls.items())}
    path.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main()
