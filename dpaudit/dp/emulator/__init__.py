"""Runs a model on the whole batch and on emulated replicas."""
