"""Passes pickled values between processes through files. Does not import torch."""

import os
import pickle
from pathlib import Path
from typing import Any

from dpaudit.core import files


def write(file: Path, value: Any) -> None:
    """Replace the file in one step, so that a reader never sees half of a value."""
    draft = file.with_name(f"{file.name}.{os.getpid()}.draft")
    draft.write_bytes(pickle.dumps(value))
    files.when_free(draft.replace, file)


def read(file: Path) -> Any:
    """Return the value that was last written."""
    return pickle.loads(files.when_free(file.read_bytes))
