"""Runs a model as often as needed, and puts back whatever it changed."""
