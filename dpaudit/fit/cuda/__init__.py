"""Where CUDA allocates other tensors than the CPU does.

``composites.py`` and ``recurrent.py`` choose CUDA's kernels, which keep less for backward. ``autocast.py`` makes real
half-precision tensors. ``workspaces.py`` and ``convolutions.py`` add what kernels hold while they run, from the tables
that ``scripts/memory_table`` measures on a GPU.
"""
