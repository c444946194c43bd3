"""Private names of aten operators: their schemas, and the groups of them that dpaudit treats alike."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor

from dpaudit.core.torch_private.lookup import Feature, find, required
from dpaudit.core.torch_private.tensors import set_data
from dpaudit.core.trees import tensors_in

Op = Any  # one overload of an aten operator

# The schemas say which operators write to their arguments, and every audit has to undo such writes.
_all_operator_names = required("torch._C._dispatch_get_all_op_names")
_all_schemas = required("torch._C._jit_get_all_schemas")
_schemas_of = required("torch._C._jit_get_schemas_for_operator")
_STATISTICS = ("running_mean", "running_var")  # batch norm writes these, though its schemas do not say so

_has_kernel, _has_kernel_for = (
    find("torch._C._dispatch_has_kernel"),
    find("torch._C._dispatch_has_kernel_for_dispatch_key"),
)
_HigherOrderOperator = find("torch._ops.HigherOrderOperator")
OPERATORS = (find("torch._ops.OpOverload"), find("torch._ops.OpOverloadPacket"))  # the classes of what is in torch.ops

# A function mode knows these by identity. One that torch lacks is never called, so its stand-in never matches.
standard_gamma, sample_dirichlet = find("torch._standard_gamma"), find("torch._sample_dirichlet")
pack_padded_sequence, pad_packed_sequence = find("torch._pack_padded_sequence"), find("torch._pad_packed_sequence")

foreach_norm: Callable[[list[Tensor]], Any] = find("torch._foreach_norm") or (
    lambda tensors: [torch.linalg.vector_norm(tensor) for tensor in tensors]
)


def _loss_kernel(path: str, function: str, reduction_position: int) -> tuple[Any, str, str, int]:
    feature = Feature(f"{function} losses", used_by=[f"torch.nn.functional.{function}"])
    return *feature.patch_point(path), function, reduction_position


# What torch.nn.functional's losses call: a patch point, the name that users know, and the position of the reduction.
LOSS_KERNELS = [
    _loss_kernel("torch._C._nn.cross_entropy_loss", "cross_entropy", 3),
    _loss_kernel("torch._C._nn.nll_loss_nd", "nll_loss", 3),
    _loss_kernel("torch._C._nn.mse_loss", "mse_loss", 2),
    _loss_kernel("torch._C._nn.l1_loss", "l1_loss", 2),
    _loss_kernel("torch._C._nn.smooth_l1_loss", "smooth_l1_loss", 2),
    _loss_kernel("torch._C._nn.huber_loss", "huber_loss", 2),
    _loss_kernel("torch._C._nn.binary_cross_entropy", "binary_cross_entropy", 3),
    _loss_kernel("torch.binary_cross_entropy_with_logits", "binary_cross_entropy_with_logits", 4),
    _loss_kernel("torch.kl_div", "kl_div", 2),
]
REDUCTIONS = ("none", "mean", "sum")  # by the number that those kernels take

# Every random draw on the CPU, the dropout inside attention and RNNs too, comes down to one of these.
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


def _called_to_move_parameters() -> set[Any]:
    """Return the functions that ``Module.to`` gives a parameter together with its moved copy, by watching it.

    If torch renamed one of them, ``model.cuda()`` would otherwise be reported for mixing devices.
    """
    functions = set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if sum(isinstance(arg, torch.Tensor) for arg in args) > 1:
                functions.add(func)
            return func(*args, **(kwargs or {}))

    module = torch.nn.ParameterList([torch.empty(0, dtype=torch.float32, device="cpu")])
    with Watching():
        module.to(torch.float64)
    return functions


# Operations whose operands may be on different devices.
ANY_DEVICES: set[Any] = {find("torch._foreach_copy_"), set_data}
ANY_DEVICES |= {find("torch._has_compatible_shallow_copy_type"), *_called_to_move_parameters()}
ANY_DEVICES |= {getattr(torch, name) for name in dir(torch) if name.startswith("_nested_")}  # sizes stay on the host
# Operations that take lists of tensors and work through them position by position.
FOREACH = {getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")} - ANY_DEVICES
# The private functions that draw random numbers.
RANDOM = {standard_gamma, sample_dirichlet}


# Where the functions that a function mode is handed are found, by the prefix of their names in cuda_table.json.
FUNCTION_OWNERS: dict[str, Any] = {
    "aten": find("torch._C._VariableFunctions"),
    "nn": find("torch._C._nn"),
    "linalg": find("torch._C._linalg"),
    "fft": find("torch._C._fft"),
    "special": find("torch._C._special"),
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "torch": torch,
}
Feature("CUDA's rules for some functions on virtual GPUs").has(*FUNCTION_OWNERS.values())  # reports a missing one


def operator_names() -> list[str]:
    """Return the name of every overload in the dispatcher, as in ``aten::add_.Tensor``. Safe to call at import."""
    return _all_operator_names() if _all_operator_names else []


@cache
def overloads_of(names: frozenset[str]) -> frozenset[str]:
    """Return the overloads of these aten operators and their in-place forms, leaving out those for named tensors."""
    parts = ((full, *full.removeprefix("aten::").partition(".")) for full in operator_names())
    return frozenset(
        full for full, name, _, overload in parts if name.removesuffix("_") in names and "name" not in overload
    )


@lru_cache(maxsize=4096)
def writes_only_to_out(function: Any) -> bool:
    """Return whether a torch function is one operator, whose schemas let it write only to an ``out`` argument."""
    if not isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return False
    schemas = _schemas_of(f"aten::{function.__name__}")
    arguments = [argument for schema in schemas for argument in schema.arguments if not argument.kwarg_only]
    return bool(schemas) and not any(map(_is_written, arguments))


@lru_cache(maxsize=4096)
def writes_first_argument(name: str) -> bool | None:
    """Return whether each schema of this ATen operator changes its first argument, or None if there is no such one."""
    firsts = [schema.arguments[0] for schema in _schemas_of(f"aten::{name}") if schema.arguments]
    return all(map(_is_written, firsts)) if firsts else None


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS


def writing_operators() -> frozenset[str]:
    """Return every overload whose schema says that it changes an argument. Libraries may add more at any time."""
    return _writing_among(tuple(operator_names()))


@lru_cache(maxsize=1)
def _writing_among(names: tuple[str, ...]) -> frozenset[str]:
    writing = {
        f"{schema.name}.{schema.overload_name}".removesuffix(".")
        for schema in _all_schemas()
        if (schema.is_mutable or _STATISTICS[0] in str(schema)) and "name" not in schema.overload_name
    }
    # Collectives are refused, and their arguments do not survive the way through Python.
    return frozenset(name for name in writing.intersection(names) if "c10d" not in name)


def is_higher_order(op: Op) -> bool:
    """Return whether the operator takes functions, as ``cond`` and ``flex_attention`` do. It has no schema."""
    return isinstance(op, _HigherOrderOperator)


@cache
def op_name(op: Op) -> str:
    """Return the operator's name without its overload: ``scatter_`` for ``aten.scatter_.src``."""
    return op._schema.name.removeprefix("aten::")


@cache
def _defaults(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by their names in the schema, with the defaults filled in."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def as_call(op: Op, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return args and kwargs for a call: the inverse of ``named_arguments``."""
    by_keyword = {argument.name for argument in op._schema.arguments if argument.kwarg_only}
    args = tuple(value for name, value in arguments.items() if name not in by_keyword)
    return args, {name: value for name, value in arguments.items() if name in by_keyword}


@cache
def written_names(op: Op) -> list[str]:
    """Return the names of the arguments that the operator writes to."""
    return [argument.name for argument in op._schema.arguments if _is_written(argument)]


def written_tensors(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that this call writes to."""
    arguments = named_arguments(op, args, kwargs)
    return tensors_in(arguments[name] for name in written_names(op))


@cache
def computes_tensors(op: Op) -> bool:
    """Return whether it computes values, unlike a view or a query such as ``is_same_size``."""
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return False
    return bool(written_names(op)) or any("Tensor" in str(result.type) for result in op._schema.returns)


@cache
def is_composite(op: Op) -> bool:
    """Return whether it is made of other operators. A dispatch mode sees it whole only under inference mode."""
    has_kernel = partial(_has_kernel_for, op.name())
    return _has_kernel(op.name()) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def schema_arguments(name: str) -> list[list[Any]]:
    """Return the arguments of each overload of an aten operator."""
    return [schema.arguments for schema in _schemas_of(f"aten::{name}")]
