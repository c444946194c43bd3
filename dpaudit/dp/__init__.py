"""The audit of a DataParallel call: the whole batch against the split one. ``steps.py`` gives its order."""
