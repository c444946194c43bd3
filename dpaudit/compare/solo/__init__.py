"""Solo runs: the script on one device, with its own batches and no tape. They answer what the reference cannot.

    metrics.py  Does a number that differs depend on an evaluation's outputs? Disturb those, and see whether it moves.
    crashes.py  Does a script that crashed on several devices crash on one?

``runs.py`` starts them, once the comparison is over and only if it left such a question. ``process.py`` is their
inside, and the only file here that imports torch.
"""
