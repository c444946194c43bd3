"""The mechanisms that every feature shares, one for each job.

A *session* (``session.py``) collects an audit's calls and findings into a report. A *key path* (``paths.py``) names a
value among nested arguments, such as ``args[0].mask``. A *patch* (``patches.py``) replaces an attribute of torch for a
while, and a *tap* (``taps.py``) only observes a method.

To audit ``model(batch)``, a feature validates its options (``options.py``), walks the arguments (``trees.py``,
``batch.py``, ``axis_spec.py``), compares tensors (``numerics.py``, within ``tolerances.py``), finds the user's line
(``frames.py``), and records a finding in the session. An error of our own on the way ends in ``guard.py``.
"""
