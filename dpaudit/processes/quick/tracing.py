"""Finds the code that computes something else under a trace function, which is then not watched.

Before Python 3.13, reading ``f_locals`` refills the dict that ``locals()`` returns, and after each call of a trace
function that dict is written back to the variables.
"""

import ast
import inspect
import sys
from functools import lru_cache
from types import CodeType

from dpaudit.processes.quick.loop_source import parse


@lru_cache(maxsize=4096)
def would_change(code: CodeType) -> bool:
    """Return whether this is a class's body, or a function that keeps ``locals()`` or loops over it."""
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return code.co_name != "<module>"
    if sys.version_info >= (3, 13) or "locals" not in code.co_names:
        return False
    lines = {line for *_, line in code.co_lines()}
    return any(
        isinstance(node, ast.Call) and node.lineno in lines and ast.unparse(node) == "locals()"
        for parent in ast.walk(parse(code.co_filename))
        if not isinstance(parent, ast.Compare | ast.Subscript | ast.keyword)  # these are done with it at once
        for node in ast.iter_child_nodes(parent)
    )


@lru_cache(maxsize=4096)
def lines_to_leave_unread(code: CodeType) -> frozenset[int]:
    """Return the lines of a function at which a trace function must not read its variables.

    In Python 3.12 a comprehension's variable shares its entry in ``f_locals`` with an outer function's variable of the
    same name, and is then overwritten with that.
    """
    if sys.version_info[:2] != (3, 12) or set(code.co_varnames).isdisjoint(code.co_freevars):
        return frozenset()
    comprehensions = ast.ListComp | ast.SetComp | ast.DictComp
    nodes = (node for node in ast.walk(parse(code.co_filename)) if isinstance(node, comprehensions))
    return frozenset(line for node in nodes for line in range(node.lineno, (node.end_lineno or 0) + 1))
