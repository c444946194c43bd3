"""Pure functions from evidence to findings. Nothing here imports torch."""
