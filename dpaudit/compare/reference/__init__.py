"""Makes the reference do the ranks' work on one device.

``one_device.py`` collapses the job to one process. ``batches.py`` (from a DataLoader), ``manual_batches.py`` (from
anywhere else) and ``draws.py`` feed it from the tape, in the row order that ``row_order.py`` works out.
``feed.py`` joins those three. ``undeclared_shards.py`` puts the ranks' tensors together where no DTensor says how.
"""
