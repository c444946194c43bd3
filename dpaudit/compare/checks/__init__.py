"""Compares what the reference computed with what the ranks recorded, and returns the records of ``evidence.py``.

``step_checks.py`` runs the checks of an optimizer step, ``initial_weights.py`` that of a new model, and ``metrics.py``
those of reported numbers. ``origin.py`` finds the line behind a difference in the gradient, with
``backward_origin.py`` and ``rank_local.py``. ``rounding.py`` measures the tolerances, and ``schedule_length.py`` checks
a schedule that both runs share. ``phases.py`` tells training from evaluation. ``pooled_gradients.py`` serves
optimizers that reduce the gradients themselves.
"""
