"""Builds frozen records from parsed JSON. Their type annotations are the schema."""

from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_field_types = cache(get_type_hints)


def decode(kind: Any, value: Any, place: str) -> Any:
    """Build a value of the annotated type from parsed JSON, or say where it does not fit."""
    options = get_args(kind)
    if NoneType in options:
        return None if value is None else decode(options[0], value, place)
    if get_origin(kind) is Literal:
        if value in options:
            return value
        expected = f"one of {', '.join(options)}"
    elif get_origin(kind) is tuple:
        if isinstance(value, list):
            return tuple(decode(options[0], item, f"{place}[{index}]") for index, item in enumerate(value))
        expected = "a list"
    elif is_dataclass(kind):
        if isinstance(value, dict):
            return _decode_record(kind, value, place)
        expected = "an object"
    elif type(value) is kind:
        return value
    else:
        expected = f"of type {kind.__name__}"
    raise ValueError(f"damaged report: {place} should be {expected}, but is {value!r:.40}")


def _decode_record(kind: Any, value: dict[str, Any], place: str) -> Any:
    for field in fields(kind):
        if field.name not in value and field.default is MISSING:
            raise ValueError(f"damaged report: {place}.{field.name} is missing")
    types = _field_types(kind)
    return kind(**{name: decode(types[name], value[name], f"{place}.{name}") for name in types if name in value})
