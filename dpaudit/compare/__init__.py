"""Compares a whole script on several devices with the same script on one.

The two runs go side by side. The ranks write what they read, drew and computed to a tape; the reference follows a step
or two behind, takes their batches, draws and weights from it, and measures where its own results depart.
"""
