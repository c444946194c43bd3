"""Builds frozen records from parsed JSON. Their type annotations are the schema."""

import reprlib
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_MAX_INTEGER_BITS = 64  # as torch's sizes; the renderers' arithmetic would overflow on much longer ones

_field_types = cache(get_type_hints)


def decode(annotation: Any, value: Any, path: str) -> Any:
    """Build a value of the annotated type from parsed JSON, or say where it does not fit."""
    type_arguments = get_args(annotation)
    if NoneType in type_arguments:
        return None if value is None else decode(type_arguments[0], value, path)
    if get_origin(annotation) is Literal:
        if value in type_arguments:
            return value
        expected = f"one of {', '.join(type_arguments)}"
    elif get_origin(annotation) is tuple:
        if isinstance(value, list):
            return tuple(decode(type_arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value))
        expected = "a list"
    elif is_dataclass(annotation):
        if isinstance(value, dict):
            return _decode_record(annotation, value, path)
        expected = "an object"
    elif annotation in (int, float) and type(value) is int:  # jq and JavaScript write 1.0 as 1
        if value.bit_length() <= _MAX_INTEGER_BITS:
            return annotation(value)
        expected = f"an integer of at most {_MAX_INTEGER_BITS} bits"
    elif type(value) is annotation:
        return value
    else:
        expected = f"of type {annotation.__name__}"
    raise ValueError(f"damaged report: {path} should be {expected}, but is {reprlib.repr(value):.40}")


def _decode_record(annotation: Any, value: dict[str, Any], path: str) -> Any:
    for field in fields(annotation):
        if field.name not in value and field.default is MISSING:
            raise ValueError(f"damaged report: {path}.{field.name} is missing")
    types = _field_types(annotation)
    return annotation(**{name: decode(types[name], value[name], f"{path}.{name}") for name in types if name in value})
