"""Carries the audit into every Python process of a job, and merges the reports of those processes.

Terms:

- A *job* is a script with all the processes that it starts on one machine: ranks, launchers and DataLoader workers.
- The *supervisor* is the process of the ``dpaudit`` command. It starts the job, outlives it, and never imports torch.
  A ``dpaudit.watch`` block has no supervisor: the process that opened it merges the reports of its children.
- A *rehearsal* is a job on virtual GPUs or with ``--ranks``. Only a rehearsal is ended when it deadlocks.
- A process *joins* the job when it imports torch. It is *active* once it has audited something or made a process group.
- A process is *stalled* while its main thread stays at one instruction and it uses next to no CPU time.

``dpaudit run --ranks 2 train.py`` passes through the files in this order:

1. ``supervisor`` writes the ``plan`` to a temporary ``folder``, and starts ``ranks``.
2. ``ranks`` starts two processes as torchrun would, and ``script`` runs train.py in each.
3. ``following.join`` opens the audit (``in_process``, ``quick``) in each rank. Any other Python process that the job
   starts gets there through ``startup/sitecustomize.py``.
4. Each process's ``reporter`` keeps its findings in the folder up to date. Its ``watchdog`` thread adds whether the
   process is stalled, and delays SIGTERM until the findings are saved.
5. ``supervisor`` reads the folder, asks ``deadlocks`` whether a stalled job can go on, passes ``signals`` on, and at
   the end waits for ``leftovers`` and has ``merging`` make one report.

``systems``, ``stores`` and ``start_methods`` hold what differs between Linux, macOS and Windows.

Patches. Besides those of ``isolation/inside/``, this folder changes these, and undoes each when the audit ends:

- ``subprocess.Popen.__init__``: a Python child that is given its own ``env`` still joins the job.
- ``subprocess.Popen.wait``, ``subprocess.Popen.poll``: record a child's exit status, which it cannot learn itself.
- ``multiprocessing.spawn.get_preparation_data``: the children of an older fork server join the job.
- ``sys.exit``, ``os._exit``: record why the process exits, and save its findings first.
- ``torch.distributed``'s ``rendezvous`` and ``_update_default_pg``: record the rank and the world size.
- ``multiprocessing``'s default start method, in a rehearsal: it is Linux's on every system that has it.
- ``BaseProcess.start`` and ``reduction.dump``, in a rehearsal: explain a worker that cannot start without fork.
- ``TCPStore.__init__``, in a rehearsal on a torch without libuv: passes ``use_libuv=False``.
- The ``wait`` methods of ``Work`` and ``Future``, under a supervisor: a stack then shows that a thread is in one.
- The trace function under ``--quick``, and in a model's call that of new threads: it watches the script's conditions.
- The environment variables ``DPAUDIT_JOBS`` and ``PYTHONPATH``: new interpreters find the job.

These stay until the process ends: an ``os.register_at_fork`` handler, and in a process that has joined, an ``atexit``
handler and the handlers of SIGTERM and SIGHUP, unless the script has its own.
"""
