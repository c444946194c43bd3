"""Carries a watch into every Python process of a job, and their reports back into one."""
