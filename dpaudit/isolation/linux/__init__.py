"""The two barriers of Linux. The launcher starts at ``entry.py``.

``namespaces.py`` and ``mounts.py`` give the command overlays and a private network. Where that is not permitted,
``landlock.py`` makes the real files read-only for it.

Landlock neither tells what it refused, nor covers ``chmod``, ``utime`` or a server's address. So under both barriers
``seccomp.py`` has the kernel pause the system calls that matter, and ask ``monitor.py``, a thread of the supervisor.
That answers by ``file_policy.py`` and ``network_policy.py``, and records each refusal with the script's line.

The system calls are made through ``libc.py``. The ``sandlock`` package needs Landlock's version 6, which Ubuntu 24.04's
first kernel lacks, and the ``landlock`` package has no stable release.
"""
