"""Runs a model on the whole batch and on emulated replicas, and leaves it as it was.

``prepared.py`` sandboxes the model, with the stand-in weights of ``weights.py``. ``emulator.py`` starts a run under a
``Setup`` (``runs.py``), ``execution.py`` calls its forwards and backwards, and ``probe.py`` sees each operation.

When a setup asks for it, the probe records a graph (``trace.py``), replaces a wrong result (``corrections.py``), or
computes in float32 or with *jitter*, which is noise of rounding's size (``precision_changes.py``). ``line_watch.py``
finds the lines that write to Python objects, and ``cuda_queries.py`` keeps the virtual GPUs out of the model's caches.
"""
