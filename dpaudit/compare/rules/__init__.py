"""Turns the evidence into findings. Does not import torch."""
