"""Makes blanks: tensors of any size on pages that the system only provides once they are written to."""

import math
import mmap
import sys
from typing import NamedTuple

import torch
from torch import Tensor

# Elements that are really computed on a virtual GPU. Integers are masks, lengths and indices, which decide shapes.
SMALL_FLOATS, SMALL_INTEGERS = 2**15, 2**24

_IS_BLANK = "dpaudit_is_blank"  # on a storage
_LARGEST_FILLED = 2**17  # bytes
# Without it Linux refuses a mapping that is larger than its memory, and later the fork of a DataLoader's worker.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size: int  # of its storage, in bytes

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        """Return the layout of a tensor that is alone in its storage."""
        shape, stride = tuple(tensor.shape), tensor.stride()
        span = 1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True)) if all(shape) else 0
        return cls(shape, stride, tensor.dtype, span * tensor.dtype.itemsize)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        """Return the layout of ``torch.empty(shape, dtype=dtype)``."""
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, stride, dtype, math.prod(shape) * dtype.itemsize)

    @property
    def is_small(self) -> bool:
        return is_small(math.prod(self.shape), self.dtype)


def is_small(elements: int, dtype: torch.dtype) -> bool:
    """Return whether a tensor of this size is cheap enough to compute."""
    return elements <= (SMALL_FLOATS if dtype.is_floating_point or dtype.is_complex else SMALL_INTEGERS)


def blank(layout: Layout) -> Tensor:
    """Return a tensor that reads as zeros or, if it is a small one of floats, as ones."""
    if layout.size <= _LARGEST_FILLED:
        tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="cpu")
        return tensor.fill_(int(layout.dtype.is_floating_point))
    if sys.platform == "win32":
        pages = mmap.mmap(-1, layout.size)
    else:
        pages = mmap.mmap(-1, layout.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    setattr(storage, _IS_BLANK, True)
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.stride)


def is_blank(storage: object) -> bool:
    """Return whether a storage is on such pages. It cannot be resized."""
    return hasattr(storage, _IS_BLANK)
