"""Observes one rank of a distributed job, and exchanges the evidence with the other ranks."""
