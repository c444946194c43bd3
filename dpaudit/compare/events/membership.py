"""This process's rank and the world size."""

import os

import torch.distributed as dist


class Membership:
    """Knows both also before the process group is made, and after it is destroyed."""

    def __init__(self) -> None:
        self._known = 0, 1

    def __call__(self) -> tuple[int, int]:
        """Return the rank and the world size."""
        if dist.is_available() and dist.is_initialized():
            self._known = dist.get_rank(), dist.get_world_size()
        elif self._known == (0, 1) and "RANK" in os.environ:
            return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
        return self._known
