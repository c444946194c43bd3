"""Parsers for the inputs, arguments and axes that ``check`` takes. Nothing typed here is ever executed."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from dpaudit.core import options
from dpaudit.report.records import Shape

_NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class InputSpec:
    """One ``--input``: the random tensor to make, and its keyword if it is not positional."""

    name: str | None
    shape: Shape
    dtype: str = "float32"
    values: tuple[float, float] | None = None  # from the first up to, not including, the second


def input_spec(text: str) -> InputSpec:
    """Parse ``[NAME=]SHAPE[:DTYPE[:HIGH | :LOW:HIGH]]``."""
    name, rest = _split_name(text)
    sizes, *details = (part.strip() for part in rest.split(":"))
    dtype = details[0].lower().removeprefix("torch.") if details else "float32"
    if not dtype.isidentifier() or len(details) > 3:
        raise ValueError(f"cannot read {text!r}: write a shape, then a dtype, then a range, as in 8,64:int64:1000")
    return InputSpec(name, _shape(sizes), dtype, _range(details[1:]) if details[1:] else None)


def _shape(text: str) -> Shape:
    inner = text.removeprefix("torch.Size").strip("()[] ")
    if text and not inner:
        return ()
    sizes = re.split(r"\s*[,xX*\N{MULTIPLICATION SIGN}]\s*|\s+", inner.removesuffix(","))
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"cannot read the shape {text!r}: write whole numbers with commas between, as in 6,10,2")
    return tuple(map(int, sizes))


def _range(bounds: list[str]) -> tuple[float, float]:
    numbers = [literal(bound) for bound in bounds]
    low, high = numbers if len(numbers) == 2 else (0, numbers[0])
    if not all(type(number) in (int, float) for number in numbers) or low >= high:
        raise ValueError(f"cannot read the range {':'.join(bounds)!r}: write HIGH or LOW:HIGH, with LOW below HIGH")
    return low, high


def argument(text: str) -> tuple[str | None, Any]:
    """Parse ``[NAME=]VALUE`` into the name, or None, and the value."""
    name, value = _split_name(text)
    return name, literal(value)


def _split_name(text: str) -> tuple[str | None, str]:
    match = _NAMED.fullmatch(text)
    return (match[1], match[2]) if match else (None, text)


def literal(text: str) -> Any:
    """Return a Python literal's value, or else the text itself: the shell has usually removed a string's quotes."""
    text = text.strip()
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if text.startswith(("(", "[", "{")):
            raise ValueError(f"{text!r} is not a Python literal; strings inside brackets need quotes") from None
        return text


def axes(text: str) -> Any:
    """Parse ``--batch-dims`` into the value that ``audit`` takes as ``batch_dims``."""
    value = literal(re.sub(r"\bnone\b", "None", text))
    if isinstance(value, str | float | bool):
        raise ValueError(f"cannot read {text!r}: write one axis for all inputs, or one for each, as in 1,None")
    return value


def target(text: str) -> tuple[str, str, list[tuple[str | None, Any]]]:
    """Parse ``FILE:NAME`` or ``FILE:NAME(arguments)`` into the file or module, the name and the arguments."""
    match = re.fullmatch(r"(.+?)::?\s*([^\W\d][\w.]*)\s*(\(.*\))?", text.strip(), re.DOTALL)
    if not match:
        raise ValueError(f"cannot read {text!r}: name a file and a class or function in it, as in model.py:Net")
    options.refuse_notebook(match[1])
    try:
        call = ast.parse(f"f{match[3] or '()'}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        if any(keyword.arg is None for keyword in call.keywords):  # **kwargs
            raise ValueError
        nodes = [*((None, node) for node in call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        return match[1], match[2], [(name, ast.literal_eval(node)) for name, node in nodes]
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(
            f"the arguments {match[3]} must be Python literals; for others, write a function that builds the model"
        ) from None
