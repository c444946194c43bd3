"""Key paths, which name a value among nested arguments or outputs. Does not import torch."""

from typing import Any


class Attribute(str):
    """A key that is reached with a dot."""


class KeyPath(tuple[Any, ...]):
    """A root's name, then the keys that lead down from it. It prints as the user would index it: ``args[0].mask``."""

    __slots__ = ()

    def __truediv__(self, key: Any) -> "KeyPath":
        return KeyPath((*self, key))

    def __str__(self) -> str:
        steps = (f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in self[1:])
        return f"{self[0] if self else ''}{''.join(steps)}".removeprefix(".")

    def is_within(self, parent: "KeyPath") -> bool:
        """Return whether this is ``parent`` or a path below it."""
        return self[: len(parent)] == parent

    def without_positions(self) -> "KeyPath":
        """Return a path that is equal for all entries of one list or tuple. Positional arguments stay apart."""
        kept = 2 if self.is_within(ARGS) else 1
        return KeyPath((*self[:kept], *(... if type(key) is int else key for key in self[kept:])))


def root(name: str = "") -> KeyPath:
    """Return the path of a top-level value with this name."""
    return KeyPath((name,))


ARGS, KWARGS, OUTPUT = root("args"), root("kwargs"), root("output")
