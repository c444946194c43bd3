"""Compares a whole script on several devices with the same script on one.

Terms
    recorded run    The script on N devices, as the user would start it. Its processes are the *ranks*, also where
                    there is only one, with DataParallel. In records it is called "many".
    reference       The same script on one device, given the global batch. In records it is "one_device".
    solo run        The script on one device with no tape, afterwards, to settle a question. See ``solo/``.
    tape            The files in which each rank leaves its batches, random draws, gradients and weights.
    window          What a process does from one optimizer step to the end of the next.
    event           One entry on the tape. The reference finds it by a key, such as ("model", name).
    gap             A measured difference between the two runs.
    unequal work    The reference could not be given what the ranks had, so a difference proves nothing.

The life of one step, for ``dpaudit compare --ranks 2 train.py`` with 32 samples on each rank
    1. ``driver.py`` starts both runs side by side, with a ``folder.py`` between them. Each process enters through
       ``entry_points.py``. ``events/hooks.py`` then turns what the script does into the calls that
       ``events/callbacks.py`` lists in their order.
    2. On each rank, ``record/recorder.py`` writes the batch, the dropout masks, the gradients and the new weights
       to ``events/tape.py``, and closes the window. The ranks stay at most two steps ahead.
    3. In the reference, ``reference_run.py`` gets the same calls. For the loader's batch it returns the ranks' 64
       samples (``reference/batches.py``), and it overwrites each random draw with theirs (``reference/draws.py``).
       Forward and backward then run as the script has them, while ``checks/origin.py`` compares each result.
    4. At ``optimizer.step()``, ``checks/step_checks.py`` compares state, trained parameters, gradients, settings and
       the update. After each check the reference takes the ranks' values, so the next starts from equal ones.
       ``checks/metrics.py`` compares the numbers that the script prints or logs.
    5. The checks return the frozen records of ``evidence.py``, which ``collecting.py`` adds up to the ``Evidence``.
    6. When both runs have ended, ``rules/verdict.py`` makes findings of the evidence, in the command's process.
    7. If the reference could not decide (``rules/doubts.py``), the comparisons of ``reruns/`` are made, and
       ``rules/reruns.py`` puts all three together. If half precision leaves a doubt (``rules/widened.py``), the first
       steps of both runs are repeated in float32.

Imports go one way. Each of these uses only those before it: evidence, rerun_evidence, collecting, folder,
capacity, events/, record/, reference/, checks/, reruns/, reference_run, entry_points, solo/, rules/, rerun_driver,
driver. The tolerances are in ``core/tolerances.py``.
"""
