"""The commonest patch: call the original function, and tell a listener before or after it."""

from collections.abc import Callable
from typing import Any

__tracebackhide__ = True

Listener = Callable[..., object]


def notifying(before: Listener | None = None, after: Listener | None = None) -> Callable[[Any], Any]:
    """Return a ``Patch.replace`` that calls ``before(*args, **kwargs)`` and ``after(result, *args, **kwargs)``.

    ``after`` is not called if the original raises. The listeners' errors pass through, and what they return is dropped.
    """

    def replace(original: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            if before is not None:
                before(*args, **kwargs)
            result = original(*args, **kwargs)
            if after is not None:
                after(result, *args, **kwargs)
            return result

        return observed

    return replace
