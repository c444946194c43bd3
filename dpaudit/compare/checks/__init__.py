"""Compares what the reference computed with what the ranks recorded."""
