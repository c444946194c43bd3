"""Lets an audit run a model as often as it needs, and puts back whatever the runs changed.

- A *holder* is a mutable Python object, such as a module's ``__dict__`` or a list. Its *slots* are its entries.
- A *snapshot* is the saved slots of every holder that forward can reach.
- The *write log* copies a tensor just before its first in-place write, so that no other tensor needs a copy.

Take a forward that does ``self.calls += 1``, updates a BatchNorm and applies dropout. ``sandbox.py`` opens: the holders
(``holders.py``) are found by ``reach.py`` and saved by ``objects.py``, and ``rng.py`` saves the RNG state. While
forward runs, ``writes.py`` copies the running mean before the kernel writes to it. Afterwards all three are restored.

For the runs themselves, ``fixed_draws.py`` takes the randomness out, ``backward.py`` keeps gradients off the user's
tensors, and ``collectives.py`` stops a run that would talk to other ranks.
"""
