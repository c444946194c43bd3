"""Observers of a training script: its loaders, losses, optimizers and collectives. None needs a process group.

Each is a block that tells a listener what happens, leaves the sandbox's repetitions out, and lets the listener's
errors through.
"""
