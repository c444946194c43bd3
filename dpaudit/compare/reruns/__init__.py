"""The two comparisons that change no shape. They decide where one device cannot be given the global batch.

reshuffle       The script runs on N devices twice more, one run after the other. ``original.py`` records its first
                steps. ``reshuffled.py`` repeats them from the same weights, with each global batch divided another way
                (``dealing.py``), and each rank compares itself with its own record. If a step differs, a third run,
                the *control*, only reorders the samples within each rank. A difference that the control has too comes
                from a sample's place in the batch, and proves nothing. ``rerun.py`` has what the three have in common.
same batch      All ranks train on rank 0's batches (``same_batch.py``), and the usual reference gets that one batch.

With 4 samples on each of two ranks, ``a b c d | e f g h`` is reshuffled to ``a e b f | c g d h``. A mean over all
samples stays as it is, and a mean of each rank's own statistics does not. A loss that is divided by the world size once
too often also stays as it is; on the same batch its gradient is half of one device's.
"""
