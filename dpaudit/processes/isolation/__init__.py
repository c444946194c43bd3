"""Keeps a rehearsal from changing the user's files."""
