"""Lets ``os.rename`` and ``os.replace`` work where only the barrier is in their way.

Overlayfs cannot rename a folder that existed before the run, nor move a file from one overlay to another, as from
/tmp to the project. It says EXDEV, at which ``mv`` copies instead. This does the same.
"""

import errno
import os
from typing import Any

from dpaudit.isolation.inside.patching import FunctionPatch


def _copying_if_needed(original: Any) -> Any:
    def rename(src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        try:
            original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        except OSError as error:
            if error.errno != errno.EXDEV or src_dir_fd is not None or dst_dir_fd is not None:
                raise
            _move_by_copy(original, os.fsdecode(src).rstrip(os.sep), os.fsdecode(dst).rstrip(os.sep))

    return rename


def _move_by_copy(rename: Any, source: str, target: str) -> None:
    """Copy to a draft beside the target first, so that the last step is atomic and fails as a rename would."""
    import shutil

    draft = os.path.join(os.path.dirname(target), f".dpaudit-{os.urandom(4).hex()}")
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    remove: Any = shutil.rmtree if is_folder else os.remove
    if is_folder:
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    try:
        rename(draft, target)
    except OSError:
        remove(draft)
        raise
    remove(source)


PATCHES: list[FunctionPatch] = [("os", "rename", _copying_if_needed), ("os", "replace", _copying_if_needed)]
