"""Checks on an operation's arguments, made before its kernel starts."""
