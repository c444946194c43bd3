"""The CPU against the GPU, operation by operation."""
