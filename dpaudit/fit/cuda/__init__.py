"""Where CUDA allocates other tensors than the CPU does.

``composites.py`` and ``recurrent.py`` choose CUDA's kernels, which keep less for backward. ``autocast.py`` makes real
half-precision tensors. ``workspaces.py`` adds what kernels hold while they run, by the rules of ``temporaries.py`` and
``convolutions.py``. Tests hold these rules to what a GPU allocated, which ``scripts/memory_table/`` measures.
"""
