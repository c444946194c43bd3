"""The part of ``dpaudit fit`` that runs in the script's processes. ``recording.py`` opens the rest.

Take ``y = layer(x)`` for a large ``x`` on a GPU:

1. ``phases.py`` notes the module and the phase.
2. ``gpus.py``, the virtual GPUs' function mode, tags the result and notes which device the call is for.
3. ``skipping.py``, a dispatch mode under that, sees ``addmm``. It has ``layouts.py`` work out the result's shape, and
   returns one of the ``blanks.py``. ``made_up.py`` chooses made-up values where the script may read them.
4. ``ledger.py`` records the result's block, and its release when the storage dies.

The other files each stand in for something that would cost memory or need another machine: ``collectives.py``,
``replicas.py`` (DataParallel), ``checkpoints.py`` and ``statistics.py`` (``torch.cuda.memory_allocated`` and its kin).
``longest.py`` (with ``read_ahead.py``), ``containers.py`` and ``user_source.py`` look ahead: to longer samples, to
where a list stops growing, and to the ranks that the script singles out. ``shape_audit.py`` adds the tables of chunks
and shards, and ``process.py`` holds what the threads share.
"""
