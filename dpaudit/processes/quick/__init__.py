"""``--quick``: takes a script to its end in a few dozen optimizer steps, by jumping over the iterations between them.

Terms:

- A *counter* is something that grows as the script trains: an integer in a variable, an attribute or a buffer, the
  iterator of a running ``for``, or a pass over a DataLoader. It is known by how it changes, not by its name.
- A *condition* is a ``%`` or a comparison that the script evaluates on a growing number, such as ``step % 1000``.
  It is *due* in the iteration in which its outcome changes. A float counts if it grows evenly (``ramps``).
- A *jump* moves all counters on by some steps or epochs, as resuming from a checkpoint would. Nothing is loaded or
  computed for them. Every step that does run is audited and compared like any other.
- The *leader* is the job that decides on the jumps. The other runs of a comparison follow it.

Take 300 epochs of 600 batches, with validation under ``if step % 1000 == 0``:

1. ``fast_forward`` gets each optimizer step. By the third, ``growth`` has seen two of the ``counters`` grow by one,
   ``step`` and the pass, and ``conditions`` has seen the ``%`` (``expressions``). That is due after the pass ends, so
   the jump is to the pass's last batch.
2. ``agreement`` makes that the same on every rank. ``passes`` skips the batches, and ``step`` becomes 599.
3. In the second epoch one jump leads to step 1000, and another to the last batch. The validation's pass is cut to its
   first two batches and its last by ``passes`` alone.
4. As the third epoch begins, no condition is left. ``running_loops`` finds the iterator of ``range(300)``, and this
   epoch becomes the last. The script then goes on to whatever follows its training.

Where no jump is possible the script simply runs, until the time budget ends it. ``loop_source`` reads whether that
leaves anything out. ``branches`` lists what never ran behind a condition that could not be read.
"""
