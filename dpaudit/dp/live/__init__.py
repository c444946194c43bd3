"""Audits DataParallel calls as a script makes them, under ``wrap``, ``watch`` and ``dpaudit run``."""
