"""Every use of a private torch name, with one module for each of torch's subsystems.

A new release of torch is checked here first. No module here reads a private name directly: each goes through
``lookup.py``, and so declares what is lost if a release lacks it. A constant in capitals that holds an owner and a name
is a patch point, for ``Patch(*POINT, ...)`` or ``tap(*POINT, ...)``.
"""
