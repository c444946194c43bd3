"""The inside of a solo run for ``counts.py``: sets variables to 1 as the script starts a process."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from torch.overrides import TorchFunctionMode

from dpaudit.compare.events.lines import here
from dpaudit.compare.events.operations import divisor_of
from dpaudit.compare.solo.task import CountTask
from dpaudit.core import frames
from dpaudit.core.imports import patched_on_import
from dpaudit.core.patches import Patch, patched

__tracebackhide__ = True


class _Divisions(TorchFunctionMode):
    """Passes on each number that one line divides a tensor by."""

    def __init__(self, task: CountTask, on_divisor: Callable[[float], None]) -> None:
        super().__init__()
        self._task, self._on_divisor = task, on_divisor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (divisor := divisor_of(getattr(func, "__name__", ""), args)) and here() == self._task.location:
            self._on_divisor(divisor)
        return func(*args, **kwargs or {})


def with_ones(worker: Callable[..., object], args: Any, task: CountTask) -> tuple[tuple[Any, ...], int]:
    """Set the task's variables to 1. Return the worker's new arguments, and the number of variables that it has.

    They are the arguments, their fields and the worker's globals, where those hold the number of processes.
    """
    arguments = dict(enumerate(args))
    fields = (each if isinstance(each, MutableMapping) else getattr(each, "__dict__", None) for each in args)
    tables: list[Any] = [arguments, *fields, getattr(worker, "__globals__", None)]
    distinct = {id(table): table for table in tables if isinstance(table, MutableMapping)}.values()
    variables = [
        (table, key)
        for table in distinct
        for key, value in table.items()
        if type(value) is int and value == task.processes
    ]
    for number, (table, key) in enumerate(variables):
        if task.variable in (None, number):
            table[key] = 1
    return tuple(arguments.values()), len(variables)


@contextmanager
def changing(
    task: CountTask, on_variables: Callable[[int], None], on_divisor: Callable[[float], None]
) -> Iterator[None]:
    """Change the variables of the first worker that the block's script starts, and report the line's divisors."""
    has_started = False

    def arguments_for(worker: Any, args: Any) -> Any:
        nonlocal has_started
        code = getattr(inspect.unwrap(worker), "__code__", None)
        if has_started or code is None or frames.code_owner(code.co_filename) != frames.USER:
            return args
        has_started, (args, variables) = True, with_ones(worker, args, task)
        on_variables(variables)
        return args

    def spawning(original: Any) -> Any:
        return lambda fn, args=(), *rest, **options: original(fn, arguments_for(fn, args), *rest, **options)

    def making_process(original: Any) -> Any:
        def initialise(
            self: Any,
            group: Any = None,
            target: Any = None,
            name: Any = None,
            args: Any = (),
            *rest: Any,
            **options: Any,
        ) -> None:
            original(self, group, target, name, arguments_for(target, args), *rest, **options)

        return initialise

    rows = (
        (module, "start_processes", spawning) for module in ("torch.multiprocessing", "torch.multiprocessing.spawn")
    )
    with (
        patched_on_import(rows),
        patched([Patch(BaseProcess, "__init__", making_process)]),
        _Divisions(task, on_divisor),
    ):
        yield
