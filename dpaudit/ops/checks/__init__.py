"""Checks on an operation's arguments, made before its kernel starts.

``checker.py`` intercepts operators, and ``table.py`` names their checks in ``indices.py``, ``values.py`` and
``order.py``. A check takes the arguments by their names in the operator's schema, and yields the problems that it sees.
"""
