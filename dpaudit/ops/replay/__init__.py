"""Compares the CPU with the GPU, operation by operation.

``driver.py`` starts a ``comparison.py``, which calls the model in a sandbox (``model_call.py``). ``replay.py`` captures
each operation as an ``OpCall`` (``op_call.py``). ``explanations.py`` runs it on the other device, on ``copies.py`` of
its arguments. ``gaps.py`` measures the difference, and ``unspecified.py`` knows where torch allows several results.
``repro.py`` saves a script that reproduces a mismatch.
"""
