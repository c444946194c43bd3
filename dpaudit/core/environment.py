"""The environment variables that more than one feature reads. Does not import torch."""

VISIBLE = "CUDA_VISIBLE_DEVICES"
