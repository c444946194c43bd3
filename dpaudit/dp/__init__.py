"""The audit of an ``nn.DataParallel`` call: the model runs on the whole batch and on its chunks, and both are compared.

Terms:

- *whole*, *reference*: the run of the whole batch on one device, which is taken to be right.
- *chunk*: one replica's samples. A *split* is a run on chunks, measured against the reference.
- *cut*, *layout*: the axis along which one input is divided, and the batch axes of all inputs.
- *relation*: how the replicas' values for an output give the one-device value: joined, summed, averaged or not at all.
- *departure*: the first operation at which a replica stops computing its share of the whole batch.
- *spot*: a source line, with its module and operation.
- *evidence*: all that was measured about a call, as records without tensors. Only the rules make findings of it.

An example: ``dpaudit.audit(model, x)``, where forward returns ``x - x.mean(0)``.

1. ``example_audit.py`` checks the arguments, and ``wrappers.py`` settles the replica count and ``dim``.
2. ``audit.py`` puts the model in the sandbox of ``emulator/``, and ``experiment.py`` runs the reference.
3. ``steps.py`` runs the DataParallel and then each step. ``structure.py`` pairs the outputs, and ``relations.py`` finds
   that their values differ.
4. ``replica_effects.py`` and ``rounding.py`` rule out replication and rounding, and ``batch_axes.py`` a wrong cut.
5. ``departures.py`` has one replica traced, and ``divergence.py`` follows the wrong values back to this line.
   ``independence.py`` shows that samples affect each other, and ``later_faults.py`` looks for a fault behind this one.
6. ``state_writes.py`` compares what forward wrote, and ``gradients.py`` the gradients.
7. ``conclusions.py`` fills in the records of ``evidence.py``, and ``rules/diagnosis.py`` reports ``cross-sample-op``.

``sweep.py`` repeats this for other batch sizes and replica counts, and ``live/`` for the calls of a running script.
``data_parallel.py`` is ``dpaudit.DataParallel``, which ``fixes.py`` tries as a remedy. ``unmatched_draws.py`` and
``reductions.py`` keep chance from deciding, and ``uncut_inputs.py`` names a batch that no axis can cut.
"""
