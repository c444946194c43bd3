"""Starts a comparison's processes by forking from a server that has imported torch, and not as new interpreters."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace

import dpaudit
from dpaudit.processes import supervisor
from dpaudit.processes.folder import JOBS

CONTEXT = multiprocessing.get_context("forkserver")
_starting = threading.Lock()


def preload(*modules):
    own = ["dpaudit.processes.ranks", "dpaudit.compare.reference", "dpaudit.compare.extras", __name__]
    CONTEXT.set_forkserver_preload(["torch._dynamo", *own, *modules])


preload()


def _python(words, environment, folder, outputs):
    import torch

    from dpaudit.processes import following, ranks
    from dpaudit.processes.plan import Script
    from dpaudit.processes.script import run_as_main

    os.environ.clear()
    os.environ.update({"PYTHONHASHSEED": "0", **environment})  # with one, ranks are forked even if the script has sets
    os.chdir(folder)
    tempfile.tempdir = None
    torch.set_num_threads(1)
    torch._dynamo.config.disable = True  # it has read the environment already
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process()._config["daemon"] = False
    for descriptor, path in outputs.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    if "dpaudit.processes.ranks" in words:
        ranks.main(*words[words.index("dpaudit.processes.ranks") + 1 :])
    else:
        following.join(environment[JOBS])
        run_as_main(Script(words[0], tuple(words[1:])))
    sys.stdout.flush()


class _Popen:
    log = os.devnull

    def __init__(self, command, env, stdout=None, stderr=None, **unused):
        def path(stream):
            return self.log if stream is None else os.devnull if stream == subprocess.DEVNULL else stream.name

        self._process = CONTEXT.Process(
            target=_python, args=(command[1:], env, os.getcwd(), {1: path(stdout), 2: path(stderr)})
        )
        with _starting:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _starting:
            return self._process.exitcode

    returncode = property(poll)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with _starting:
            self._process.join()


def compare(script, *args, **options):
    """The report, and what the script wrote to the terminal."""
    with tempfile.NamedTemporaryFile("r") as log:
        real, supervisor.subprocess, _Popen.log = supervisor.subprocess, SimpleNamespace(Popen=_Popen), log.name
        try:
            return dpaudit.compare_script(script, args, **options), log.read()
        finally:
            supervisor.subprocess = real
