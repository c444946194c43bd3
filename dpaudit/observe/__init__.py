"""Observers of a training script, which all features share. None needs a process group.

An *observer* is a ``with`` block that patches torch and tells a *listener*, a function or object of the caller's, what
the script does. It lets the listener's errors through. A *repetition* is dpaudit's own run of a model in a sandbox,
which observers leave out. A *pass* is one iteration over a DataLoader::

    with observing_optimizers(before=lambda optimizer: print(hyperparameters(optimizer)), after=print):
        train()

In the order of one training step:

- ``creation.py``: the lines that made modules, loaders and optimizers; ``state_loads.py``: ``load_state_dict``
- ``loaders.py``: passes, indices and batches; ``training_passes.py``: which passes are training, and which evaluation
- ``workers.py``: the random streams that a loader's workers draw from
- ``model_calls.py``: the outermost call of a model; ``draws.py``: random numbers; ``losses.py``: losses and batch norm
- ``collectives.py``: collectives, sends and receives
- ``optimizers.py``: clipping, steps and hyperparameters
- ``files.py``: checkpoints and other files written

Listeners may use ``uses.py`` to follow a tensor through later calls, and ``digests.py`` to keep a checksum of it.
"""
