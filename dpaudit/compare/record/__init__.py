"""The recorded run: ``recorder.py`` has its callbacks, which write to the tape by ``passes.py`` and ``writing.py``."""
