"""Solo runs: the script on one device, with its own batches and no tape. They answer what the reference cannot.

    metrics.py    Does a number that differs depend on an evaluation's outputs? Disturb those, and see whether it moves.
    crashes.py    Does a script that crashed on several devices crash on one?
    counts.py     Is the constant that the loss is divided by the script's number of processes? Change that, and see.
    schedules.py  Is a learning rate that differs the one that one device has after as many samples?

``runs.py`` starts them, once the comparison is over and only if it left such a question. ``process.py`` is their
inside, with ``variables.py``; only these two import torch.
"""
