"""Turns the evidence into findings. Does not import torch.

``verdict.py`` decides which gaps are findings, unless ``causes.py`` finds that the audit has their cause.
``messages.py`` words them, and ``advice.py`` chooses the fix. ``coverage.py`` says whether the rest earns a pass.
"""
