"""Runs a command as a rehearsal: it changes no real file and sends nothing. Nothing here imports torch.

A *barrier* is what the operating system enforces around the command and all its children. There are three:

- ``namespaces`` (Linux): the command sees every folder through an overlay file system, and has a private network.
- ``landlock`` (Linux without namespaces): the kernel refuses writes outside the run's temporary folder. Python's file
  functions get a *private view*, which sends their writes to copies in that folder.
- ``sandbox-exec`` (macOS): the same private view, behind Apple's sandbox.

A *refusal* is a connection or a write that the barrier stopped. It is recorded with the script's line.

    with isolated_run(IsolationOptions()) as run:
        command, environment = run.wrap(["bash", "train.sh"], os.environ)
        subprocess.run(command, env=environment)
        run.changes().written["/project/metrics.csv"].read_text()

``run.py`` makes the temporary folder, and ``choice.py`` picks the barrier. The wrapped command starts with
``launcher.py``, which reads the run's ``settings.py``, enters the barrier (``linux/``, ``macos.py``) and then becomes
the real command. Each Python process of the command runs ``inside/`` as it starts. Refusals go through ``refusals.py``
to ``messages.py``, which words them for the report. If one ends the script, ``inside/remaining_code.py`` tells whether
any training or evaluation was cut off. ``changes.py`` lists the files that the command would have written or removed,
``keeping.py`` copies downloads out, and ``cleanup.py`` ends stray processes and removes the folder.
"""
