"""Entry points: they run the steps in order and own the resulting report."""
