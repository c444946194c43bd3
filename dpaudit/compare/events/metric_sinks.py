"""Hears the numbers that a script emits.

All text is heard where it leaves Python: at ``sys.stdout``, ``sys.stderr`` and each file that is opened for writing.
That covers JSON, CSV and YAML, and any library's logs, and gives each number its line and its step. Only what is not
text needs a row in ``_DICT_SINKS``: binary files, and the trackers that isolation has switched off.
"""

import builtins
import io
import logging
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from dpaudit.compare.events import reported_numbers
from dpaudit.compare.events.reported_numbers import ReportedNumber, TextReader
from dpaudit.core.imports import patched_on_import
from dpaudit.core.listeners import notifying
from dpaudit.core.patches import Patch, patched
from dpaudit.core.torch_private import modes as private_modes

__tracebackhide__ = True

CLOCK_MARGIN = 60.0  # seconds by which a file's time may lag, or another rank may have begun earlier

# Gets a report's numbers, which are read only as it asks for them, and the tensors among the values of a dict.
Listener = Callable[[Iterator[ReportedNumber], list[Tensor]], object]


def _printed(*values: Any, **options: Any) -> Iterator[ReportedNumber]:
    """Yield the numbers in the line as ``print`` joins it. Large tensors are left out."""
    with private_modes.no_function_modes():
        small = [value for value in values if not isinstance(value, Tensor) or value.numel() == 1]
    yield from reported_numbers.in_text(" ".join(map(str, small)))


def _logged(logger: logging.Logger, record: logging.LogRecord) -> Iterator[ReportedNumber]:
    with suppress(TypeError, ValueError):  # logging has told the script of its mistake
        yield from reported_numbers.in_text(record.getMessage())


def _argument(position: int, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[position] if len(args) > position else kwargs.get(name)


def _scalar(writer: Any, tag: str, scalar_value: Any, *args: Any, **kwargs: Any) -> Any:
    return {tag: scalar_value}


# Each with how to get a dict of labelled numbers from its arguments.
_DICT_SINKS: list[tuple[str, str, Callable[..., Any]]] = [
    ("torch", "save", _argument(0, "obj")),
    *((module, "SummaryWriter.add_scalar", _scalar) for module in ("torch.utils.tensorboard.writer", "tensorboardX")),
    *(  # it writes its file up to a hundred steps later
        (f"{package}.loggers.csv_logs", "CSVLogger.log_metrics", _argument(1, "metrics"))
        for package in ("lightning.fabric", "lightning_fabric")
    ),
    ("transformers.trainer", "Trainer.log", _argument(1, "logs")),
    ("accelerate.accelerator", "Accelerator.log", _argument(1, "values")),
    ("mlflow", "log_metrics", _argument(0, "metrics")),
    ("mlflow", "log_metric", lambda key, value, *args, **kwargs: {key: value}),
]
# These take a metric's name and value, and report it later, when the script's line is off the stack.
DEFERRED = [(f"{package}.core.module", "LightningModule.log") for package in ("lightning.pytorch", "pytorch_lightning")]
# These are only counted, for the record of what was covered.
CHECKPOINTS = [("torch", "save"), ("safetensors.torch", "save_file"), ("torch.distributed.checkpoint", "save")]


class _HeardFile(io.TextIOWrapper):
    """A text file that passes on what is written to it.

    A patch of the instance would be a reference cycle, and ``json.dump(x, open(...))`` would no longer close its file.
    """

    on_text: Callable[[str], None]

    def write(self, text: str, /) -> int:
        written = super().write(text)
        self.on_text(text)
        return written


class _Sinks:
    """The replacements for the functions that emit numbers. Only the main thread's are heard."""

    def __init__(self, listener: Listener, heard_files: set[str]) -> None:
        self._listener, self._heard_files = listener, heard_files
        self._readers: defaultdict[object, TextReader] = defaultdict(TextReader)  # a file may be opened for each row
        self._is_in_line = False  # in `print` or logging, whose line is heard once, as a whole
        self._began = time.time()

    @property
    def _is_heard(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def _hear_text(self, stream: object, text: str) -> None:
        if self._is_heard and not self._is_in_line and isinstance(text, str):
            self._listener(self._readers[stream].read(text), [])

    def _hear_dict(self, values: Any) -> None:
        if self._is_heard:
            items = values.values() if isinstance(values, dict) else ()
            self._listener(reported_numbers.in_value(values), [item for item in items if isinstance(item, Tensor)])

    def lines(self, numbers_of: Callable[..., Iterator[ReportedNumber]]) -> Callable[[Any], Any]:
        """Return the replacement for a function that emits one line."""

        def replace(original: Any) -> Any:
            def emit(*args: Any, **kwargs: Any) -> Any:
                if self._is_in_line or not self._is_heard:
                    return original(*args, **kwargs)
                self._is_in_line = True
                try:
                    result = original(*args, **kwargs)
                    self._listener(numbers_of(*args, **kwargs), [])
                finally:
                    self._is_in_line = False
                return result

            return emit

        return replace

    def terminal(self, name: str) -> Callable[[Any], Any]:
        """Return the replacement for a standard stream's ``write``. It leaves out progress bars."""
        return notifying(after=lambda _, text: None if "\r" in text else self._hear_text(name, text))

    def dicts(self, values_of: Callable[..., Any]) -> Callable[[Any], Any]:
        """Return the replacement for a function whose arguments hold labelled numbers."""
        return notifying(after=lambda _, /, *args, **kwargs: self._hear_dict(values_of(*args, **kwargs)))

    def opening(self, original: Any) -> Any:
        """Return an ``open`` whose writable text files are heard."""

        def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
            stream = original(file, *args, **kwargs)
            if type(stream) is not io.TextIOWrapper or not stream.writable():
                return stream
            name, mode, newline = stream.name, stream.mode, args[4] if len(args) > 4 else kwargs.get("newline")
            settings = stream.encoding, stream.errors, newline, stream.line_buffering
            heard: Any = _HeardFile(stream.detach(), *settings)
            heard.mode, heard.on_text = mode, lambda text: self._hear_text(name, text)
            if isinstance(file, str | bytes | os.PathLike):
                self._heard_files.add(os.path.realpath(os.fsdecode(file)))
            if "w" in mode:
                self._readers.pop(name, None)
            return heard

        return open_file

    def on_copied(self, copy: Any, /, src: Any, *args: Any, **kwargs: Any) -> None:
        """Take the copy of a file that is older than the run as heard. It holds no result, but code or settings."""
        with suppress(OSError):  # a link may lead nowhere
            if os.stat(src).st_mtime < self._began - CLOCK_MARGIN:
                self._heard_files.add(os.path.realpath(os.fsdecode(copy)))

    def on_wandb_run(self, run: Any, /, *args: Any, **kwargs: Any) -> None:
        """Hear this run's ``log``, whatever its class. A disabled run has one of its own, which writes nothing."""
        hearing = self.dicts(_argument(0, "data"))
        owners: list[Any] = [run, sys.modules["wandb"]]
        for owner in owners:
            if hasattr(owner, "log"):
                owner.log = hearing(owner.log)


@contextmanager
def listening(listener: Listener, heard_files: set[str]) -> Iterator[None]:
    """Call ``listener`` for each text or dict that the script emits inside the block.

    The paths of the files that are heard go into ``heard_files``; ``written_files.py`` reads the others.
    """
    sinks = _Sinks(listener, heard_files)
    rows = [
        ("builtins", "print", sinks.lines(_printed)),
        ("logging", "Logger.handle", sinks.lines(_logged)),
        *(("sys", f"{name}.write", sinks.terminal(name)) for name in ("stdout", "stderr")),
        *((module, name, sinks.dicts(values_of)) for module, name, values_of in _DICT_SINKS),
        ("shutil", "copyfile", notifying(after=sinks.on_copied)),
        ("wandb", "init", notifying(after=sinks.on_wandb_run)),
    ]
    with patched(Patch(module, "open", sinks.opening) for module in (builtins, io)), patched_on_import(rows):
        yield
