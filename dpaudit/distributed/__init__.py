"""Audits a running torch.distributed job: each rank records what it does, and rules compare the ranks.

Terms:

- *evidence*: one rank's ``Rank`` record. A *job* maps each rank's number to its evidence.
- *digest*: a checksum of a sample. A *sketch* is two numbers for a tensor, which are close if the tensors are.
- *pass*: one iteration over a DataLoader. A *sync* is one reduction of the gradients.
- *inspected step*: one at which sketches and losses are recorded: each of the first, then ever fewer.
- *replica group*: the ranks whose copies of a parameter, or of one shard of it, must be equal.
- *reporter*: the lowest rank that is alive. It judges the job and writes the one report.

Say that a script calls ``model.module(x)`` in place of ``model(x)``, so that DDP never averages its gradients:

1. ``job.py`` sees ``init_process_group``, and starts a Recorder and a Publisher on each rank.
2. ``recorder.py`` connects the observers of ``observe/`` to the logs. ``model_hooks.py`` finds the model and gives it
   an observer (``models.py``; here ``ddp.py``, otherwise ``sharded.py`` or ``unwrapped.py``). That one notices a
   backward which the reducer did not expect.
3. At each optimizer step ``optimizer_params.py`` finds the models that it trains, and ``weight_log.py`` sketches their
   weights. The other ``*_log.py`` files, ``buffers.py`` and ``gathers.py`` record the rest of the step.
4. A thread in ``publisher.py`` takes the records (``evidence.py``), and ``exchange.py`` carries them through the
   rendezvous store.
5. On the reporter, ``rules/drift.py`` matches the ranks' sketches (``alignment.py``), finds that they differ, and words
   a rank-drift finding (``phrases.py``) with the unexpected backward as its cause.
6. ``job.py`` merges the results into the user's session.
"""
