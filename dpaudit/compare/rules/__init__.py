"""Turns the evidence into findings. Does not import torch.

``verdict.py`` decides which gaps are findings, ``messages.py`` words them, and ``advice.py`` chooses the fix.
"""
