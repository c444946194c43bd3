"""Turns the evidence on a DataParallel call into findings. Nothing here imports torch.

``diagnosis.py`` is the entry. It asks ``scatter.py``, ``replica.py`` and ``gather.py``, in the order in which data
passes through a DataParallel; ``phrases.py`` has the sentences that they share. ``sweep_summary.py`` merges a sweep's
findings. ``loss_use.py``, ``misuse.py`` and ``raised.py`` judge what only a running script shows.
"""
