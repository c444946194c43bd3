"""Audits DataParallel calls as a script makes them, under ``wrap``, ``watch`` and ``dpaudit run``.

Calls of one *kind* have the same structure, dtypes and modes, and are cut alike. To *compare* a call is to give it the
full audit of ``dp/audit.py``. A *supposed* finding is provisional: what the script does next confirms or withdraws it.

An example: ``model(x).sum().backward()``, where forward returns a mean loss.

1. ``watching.py`` intercepts the call for ``monitor.py``. Under ``wrap``, ``wrapped_models.py`` finds the monitor.
2. ``call_kinds.py`` finds the call's kind (``audited_call.py``), and ``rechecks.py`` says that a comparison is due.
3. The call itself runs. ``real_call.py`` sees its chunks, and ``shapes.py`` makes evidence of them. Had it raised,
   ``call_errors.py`` would explain the exception.
4. ``gathered_losses.py`` marks the loss, ``gradient_probe.py`` measures in backward that it was summed, and
   ``rules/loss_use.py`` reports ``gradient-mismatch``.

Between calls, ``misuse.py`` and ``wrapper_attributes.py`` watch for code that treats the wrapper as the model, and
``saved_attributes.py`` for reads of what forward assigned; ``attributes.py`` observes the reads. ``last_batch.py``
handles the short batch that ends an epoch. ``call_log.py`` logs each call's chunks, with ``inferred_shapes.py`` where
it ran on one device.
"""
