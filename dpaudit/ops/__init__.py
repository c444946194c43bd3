"""Single operations: checked before their kernels start, and replayed on a second device."""
