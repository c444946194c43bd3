"""Private torch names for standing in front of a few operators, in every thread, at no cost to the others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from dpaudit.core.torch_private import common
from dpaudit.core.torch_private.distributed import never_compiled

__tracebackhide__ = True

Handler = Callable[[dict[str, Any], Callable[[], Any]], Any]  # given the named arguments, and the call itself

# Every call carries this key, below autograd and tensor subclasses, and only factories have kernels there.
_KEY = "BackendSelect"

# Every other draw on the CPU, the dropout inside attention and RNNs too, comes down to one of these.
DRAWS = [
    "uniform_",
    "normal_",
    "random_",
    "random_.from",
    "random_.to",
    "bernoulli_.float",
    "bernoulli_.Tensor",
    "exponential_",
    "geometric_",
    "cauchy_",
    "log_normal_",
    "normal.Tensor_float",
    "normal.float_Tensor",
    "normal.Tensor_Tensor",
    "multinomial",
    "poisson",
    "binomial",
    "_standard_gamma",
    "_sample_dirichlet",
    "randperm.generator_out",
]
# These draw inside their kernels, when the argument of that name is not zero.
FUSED_DRAWS = {
    "native_dropout": "p",
    "rrelu_with_noise": "training",
    "_cudnn_rnn": "dropout",
    "_scaled_dot_product_flash_attention": "dropout_p",
    "_scaled_dot_product_efficient_attention": "dropout_p",
    "_scaled_dot_product_cudnn_attention": "dropout_p",
}


@contextmanager
def intercepted(namespace: str, handlers: Mapping[str, Handler]) -> Iterator[None]:
    """``handlers`` has one for each ``operator`` or ``operator.overload``. An operator takes only one at a time."""
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    @never_compiled
    def kernel(op: Any, names: list[str], handler: Handler, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with common.no_function_modes():
            call = partial(op.redispatch, keys & below, *args, **kwargs)
            if keys.has(torch._C.DispatchKey.Meta):  # only shapes are being worked out
                return call()
            return handler(dict(zip(names, args, strict=False), **kwargs), call)

    library = torch.library.Library(namespace, "IMPL")
    try:
        for name, handler in handlers.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            names = [argument.name for argument in op._schema.arguments]
            library.impl(op, partial(kernel, op, names, handler), _KEY, with_keyset=True)
        yield
    finally:
        library._destroy()
