"""Runs a model on the whole batch and on emulated replicas, as often as needed, and leaves no trace."""
