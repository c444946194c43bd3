"""Pickles from release 0.1.0 name this module."""

from dpaudit.dp.data_parallel import DataParallel

__all__ = ["DataParallel"]
