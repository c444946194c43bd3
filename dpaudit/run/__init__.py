"""Holds the name under which release 0.1.0 pickled its wrapper."""
