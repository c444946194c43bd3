"""Observers of a training script: its loaders, losses, optimizers and collectives. None needs a process group."""
