"""Audits single operations: checks them before their kernels start, and replays them on a second device.

- A *problem* is what a check sees in an operator's arguments, such as an index out of range.
- A *fault* is a problem with the place where it happened. It is *fatal* if the operation was not launched.
- A *difference* is an operation whose result depends on the device, with an *explanation* such as TF32 or ties.

Take ``embedding(ids)`` with an id beyond the table, under ``check_ops=True``. ``op_checks.py`` has installed
``checks/checker.py`` at the dispatcher. That looks the operator up in ``checks/table.py``, and ``checks/indices.py``
yields an ``OutOfRange`` record of ``evidence.py``. ``sites.py`` finds the user's line, ``rules/operations.py`` words
the finding, and the CPU's type of exception is raised before a GPU could hit a device-side assert.

``dpaudit.compare_devices`` starts at ``replay/driver.py``, and ends in ``rules/differences.py``.
"""
