"""Experiments on a model that turn runs into evidence."""
