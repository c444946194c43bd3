"""``dpaudit fit``: forecasts each GPU's peak memory for a script at its real size, without a GPU.

Terms:

- A *blank* is an ordinary CPU tensor whose pages are never touched, so it costs no memory however large it is.
- A tensor's values are *made up* if it is a blank, or was computed from one. Otherwise they are *real*.
- A *block* is one request to CUDA's caching allocator: a storage, or what a kernel holds while it runs.
- A GPU's *events* are its blocks' allocations and releases in order, with *marks* such as "backward begins".
- A *trace* is what one process recorded: the events of each GPU, and what else the rules need.
- A *replay* runs a GPU's events through a model of the allocator, with or without a limit.

``dpaudit fit --card h100 train.py`` passes through the files in this order:

1. ``driver.py`` starts the job as ``run --quick`` does. ``ranks.py`` chooses the ranks that stand for the others.
2. ``inside/`` runs in each of the job's processes, skips the large operations and records a trace (``evidence.py``).
   ``cuda/`` tells it where CUDA's kernels keep other tensors than the CPU's.
3. ``forecast.py`` replays the events (``replay.py``, ``allocator.py``), and judges them against a card (``cards.py``).
   ``breakdown.py`` says what the peak is made of, and ``growth.py`` what piles up from batch to batch.
4. ``rules.py`` words the findings. For a ``{}`` in the arguments, ``search.py`` repeats all this with other values.

Only ``inside/`` and ``cuda/`` import torch.
"""
