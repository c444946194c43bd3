"""Each barrier against servers, processes and mounts that the test sets up. No test here needs torch."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import dpaudit
from dpaudit.isolation import choice, keeping, macos
from dpaudit.isolation.changes import Changes
from dpaudit.isolation.run import IsolationOptions, isolated_run
from dpaudit.isolation.settings import IsolationError, Settings
from tests.isolation import operations
from tests.isolation.conftest import Server, isolated, python, require, snapshot

CHECKOUT = str(Path(dpaudit.__file__).parents[1])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def refused(run):
    return [entry.what for entry in run.refusals()]


def test_python_reaches_no_server_and_its_line_is_named(barrier, server):
    with python("import socket, sys\nsocket.create_connection(('localhost', int(sys.argv[1])))", server.address[1]) as (
        run,
        process,
    ):
        assert "ConnectionRefusedError" in process.stderr or "Cannot assign" in process.stderr
        (entry,) = refused(run)
        assert f"127.0.0.1:{server.address[1]}" in entry and entry.endswith("(script.py:2)")
    assert not server.was_reached()


@on_linux
def test_another_program_reaches_no_server_and_is_named(barrier, server):
    command = f"echo secret > /dev/tcp/127.0.0.1/{server.address[1]}"
    with python("import subprocess, sys\nsubprocess.run(['bash', '-c', sys.argv[1]])", command) as (run, _):
        assert refused(run) == [f"the connection to 127.0.0.1:{server.address[1]} by `bash` (script.py:2)"]
    assert not server.was_reached()


@pytest.mark.parametrize("kind", ["datagram", "path", pytest.param("abstract", marks=on_linux)])
def test_other_kinds_of_socket_reach_no_server(kind, barrier):
    with tempfile.TemporaryDirectory() as folder:
        if kind == "datagram":
            server = Server(kind=socket.SOCK_DGRAM)
            action = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', {server.address!r})"
        else:
            server = Server(socket.AF_UNIX, address=f"{folder}/db" if kind == "path" else f"\0{folder}")
            action = f"socket.socket(socket.AF_UNIX).connect({server.address!r})"
        with server.socket, python(f"import socket\n{action}") as (run, process):
            assert process.returncode and not server.was_reached()
            assert len(refused(run)) == 1 or sys.platform != "linux"


def test_a_host_is_refused_by_its_name_before_any_lookup(barrier):
    """The flag keeps the C library from asking a name server, should the guard fail."""
    with python("import socket\nsocket.getaddrinfo('hub.invalid', 443, flags=socket.AI_NUMERICHOST)") as (run, process):
        assert "--allow-network" in process.stderr
        assert refused(run) == ["the connection to hub.invalid (script.py:2)"]


def test_the_runs_own_processes_meet(barrier):
    source = """
        import multiprocessing, multiprocessing.shared_memory, os, socket
        if __name__ == "__main__":
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname()).close()
            with multiprocessing.get_context("spawn").Manager() as manager:
                manager.list().append(multiprocessing.Lock().acquire())
            memory = multiprocessing.shared_memory.SharedMemory(create=True, size=8)
            memory.buf[0] = 7
            twin = multiprocessing.shared_memory.SharedMemory(memory.name)
            print(twin.buf[0], os.getcwd())
            memory.unlink()
    """
    with python(source) as (run, process):
        assert (process.stdout, refused(run)) == (f"7 {os.getcwd()}\n", []), process.stderr


def test_the_machines_name_leads_to_the_private_loopback(monkeypatch):
    require("namespaces")
    monkeypatch.setenv(choice.CHOSEN_BARRIER, "namespaces")
    with python("import socket\nprint(socket.gethostbyname(socket.gethostname()), socket.if_nameindex()[0])") as (
        _,
        done,
    ):
        assert done.stdout == "127.0.0.1 (1, 'lo')\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_a_stores_client_can_look_up_its_own_address(barrier):
    with python("import socket\nsocket.getnameinfo(('::ffff:127.0.0.1', 1), 0)") as (_, process):
        assert process.returncode == 0, process.stderr


def test_with_the_network_allowed_a_server_is_reached_and_files_stay_private(barrier, server, project):
    source = "import socket, sys\nsocket.create_connection(('127.0.0.1', int(sys.argv[1])))\nopen('new', 'w')"
    with python(source, server.address[1], allow_network=True) as (run, _):
        assert (server.was_reached(), refused(run), os.listdir()) == (True, [], ["script.py"])


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
@on_linux
def test_an_empty_path_gives_the_systems_own_error(barrier):
    """The CUDA driver unlinks the empty path of an abstract socket, and does not start on any other error."""
    source = """
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        for call in (libc.unlink, libc.rmdir, libc.chmod, libc.creat):
            print(call(b"", 0o700), errno.errorcode[ctypes.get_errno()])
    """
    with python(source) as (run, process):
        assert (process.stdout, refused(run)) == ("-1 ENOENT\n" * 4, []), process.stderr


def test_files_in_shared_memory_are_read_but_stay_as_they_were(barrier):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "data").write_text("samples")
        before = snapshot(folder)
        with isolated("sh", "-c", f"cat {folder}/data; rm {folder}/data; echo 1 > {folder}.new") as (_, process):
            assert process.stdout == "samples"
        assert snapshot(folder) == before and not os.path.exists(f"{folder}.new")


def test_a_redirected_stdout_can_be_opened_by_name(barrier, tmp_path):
    with isolated_run(IsolationOptions()) as run, open(tmp_path / "log", "w") as log:
        command, environment = run.wrap(["sh", "-c", "echo loss > /dev/stdout"], os.environ)
        subprocess.run(command, env=environment, stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "loss\n"


@on_linux
def test_a_child_that_outlives_the_command_is_ended_and_the_folder_removed(barrier):
    with isolated("sh", "-c", "setsid sleep 300 > /dev/null 2>&1 & echo $!") as (run, process):
        stray = psutil.Process(int(process.stdout))
        deadline = time.monotonic() + 60
        while stray.name() != "sleep" and time.monotonic() < deadline:
            time.sleep(0.01)
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if stray.status() == psutil.STATUS_ZOMBIE:  # a container may have nobody to reap it
                raise psutil.NoSuchProcess(stray.pid)
    assert not run.folder.exists()


@on_linux
def test_a_barrier_that_fails_never_starts_the_command(barrier, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with isolated_run(IsolationOptions(), [shared]) as run:
        shared.rmdir()
        command, environment = run.wrap(["touch", "started"], os.environ)
        assert subprocess.run(command, env=environment).returncode == 125
        assert "could not be isolated" in run.explain_failure().reason
    assert os.listdir() == []


def test_an_unknown_barrier_is_an_error(monkeypatch):
    monkeypatch.setenv(choice.CHOSEN_BARRIER, "docker")
    with pytest.raises(IsolationError, match="'docker'; on this system it can be"), isolated_run(IsolationOptions()):
        pass


# Runs a command in isolation, from any Python, and prints what came of it.
REHEARSE = f"""
import json, os, subprocess, sys
sys.path.insert(0, {CHECKOUT!r})
from dpaudit.isolation.run import IsolationOptions, isolated_run
with isolated_run(IsolationOptions()) as run:
    startup = {{"PYTHONPATH": {CHECKOUT + "/dpaudit/processes/startup"!r}}}
    command, environment = run.wrap(sys.argv[1:], os.environ | startup)
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    print(json.dumps([run.settings.barrier, process.stdout, sorted(run.changes().written)]))
"""


def test_a_rehearsal_inside_a_rehearsal_sees_its_files_and_leaves_them(barrier, project):
    inner = "print(open('note').read()); open('note', 'w').write('inner')"
    source = f"""
        import subprocess, sys
        open("note", "w").write("outer")
        subprocess.run([sys.executable, "-c", {REHEARSE!r}, sys.executable, "-c", {inner!r}])
        print(open("note").read())
    """
    with python(source) as (_, process):
        assert process.stdout.splitlines()[-1] == "outer", process.stderr
        assert json.loads(process.stdout.splitlines()[0])[:2] == [barrier, "outer\n"], process.stderr
    assert os.listdir() == ["script.py"]


def in_own_namespaces(setup, *command):
    """Run shell commands and then a program with private mounts, which end with it."""
    require("namespaces")
    unshare = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--mount"]
    process = subprocess.run([*unshare, "sh", "-ec", setup, "sh", *command], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


WITHOUT_PRIVILEGES = "setpriv --bounding-set=-sys_admin --inh-caps=-sys_admin"  # so a user namespace is needed


@on_linux
@pytest.mark.parametrize("prefix", ["", WITHOUT_PRIVILEGES])
def test_mounts_inside_the_project_are_read_and_stay_as_they_were(prefix, monkeypatch):
    monkeypatch.setenv(choice.CHOSEN_BARRIER, "namespaces")
    setup = f"""
        mkdir 'a disk, with:signs' archive; echo 1 > best.pt; touch config; echo 2 > ../config
        mount -t tmpfs disk a\\ *; echo 3 > 'a disk, with:signs/data'
        mount -t tmpfs archive archive; echo 4 > archive/data; mount -o remount,bind,ro archive
        mount --bind ../config config
        {prefix} "$@"
        cat best.pt config a*/data
    """
    edit = (
        'cat best.pt config a*/data; for f in best.pt config a\\ */data; do echo 9 > "$f"; cat "$f"; done; rm best.pt'
    )
    result, *afterwards = in_own_namespaces(setup, sys.executable, "-c", REHEARSE, "sh", "-ec", edit).splitlines()
    assert json.loads(result)[1].split() == list("1234999")
    assert afterwards == list("1234")


@on_linux
def test_where_namespaces_are_denied_landlock_takes_over(monkeypatch):
    require("landlock")
    monkeypatch.delenv(choice.CHOSEN_BARRIER, raising=False)
    Path("best.pt").touch()
    # The limit is that of the test's own user namespace.
    denied = 'echo 0 > /proc/sys/user/max_mnt_namespaces; exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-ec", denied, "sh", sys.executable, "-c", REHEARSE, "rm", "best.pt"]
    assert json.loads(in_own_namespaces('"$@"', *command))[0] == "landlock"
    assert os.listdir() == ["best.pt"]


@on_linux
def test_where_the_temporary_folder_is_an_overlay_the_writes_stay_in_memory(monkeypatch, tmp_path):
    monkeypatch.setenv(choice.CHOSEN_BARRIER, "namespaces")
    Path("best.pt").touch()
    setup = """
        cd ..; mkdir lower upper work tmp; mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work tmp
        export TMPDIR=$PWD/tmp; cd project; "$@"
    """
    result = in_own_namespaces(setup, sys.executable, "-c", REHEARSE, "sh", "-c", "rm best.pt; echo 1 > new; ls")
    assert json.loads(result) == ["namespaces", "new\n", [str(tmp_path / "project/new")]]
    assert os.listdir() == ["best.pt"]


NOBODY = 65534


@pytest.fixture
def as_ordinary_user(monkeypatch):
    """Yields a folder of root's, and a function that rehearses a command as a user without privileges."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("needs root, to make files of two owners")
    monkeypatch.delenv(choice.CHOSEN_BARRIER, raising=False)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        os.mkdir(temporary := f"{folder}/tmp")
        os.chown(temporary, NOBODY, NOBODY)

        def run(*command, cwd=folder, groups=()):
            environment = {"PATH": os.defpath, "TMPDIR": temporary, "HOME": temporary}
            ids = {"user": NOBODY, "group": NOBODY, "extra_groups": groups}
            return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, **ids)

        def can_rehearse(interpreter):
            try:
                return '"namespaces"' in run(interpreter, "-c", REHEARSE, "true").stdout
            except OSError:
                return False

        if not (interpreter := next(filter(can_rehearse, [sys.executable, "/usr/bin/python3"]), None)):
            pytest.skip("an ordinary user can read no Python and this checkout, or has no namespaces")

        def rehearse(*command, **options):
            words = [interpreter if word == "python" else word for word in command]
            process = run(interpreter, "-c", REHEARSE, *words, **options)
            assert os.listdir(temporary) == []
            return json.loads(process.stdout)

        yield Path(folder), rehearse


def give_away(folder, group=NOBODY):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, NOBODY, group)


def test_an_ordinary_user_writes_below_folders_of_root(as_ordinary_user):
    root, rehearse = as_ordinary_user
    for folder in (project := root / "users/me", output := root / "scratch/users/me"):
        operations.prepare(folder)
        give_away(folder)
    before = snapshot(root / "users"), snapshot(root / "scratch")
    source = "import os, sys; os.rename('runs', 'older'); open(sys.argv[1][6:] + '/old.txt', 'w'); print(os.getuid())"
    barrier, stdout, written = rehearse("python", "-c", source, f"--out={output}", cwd=project)
    assert (barrier, stdout) == ("namespaces", f"{NOBODY}\n")
    assert {f"{project}/older/deep/3.pt", f"{output}/old.txt"} <= set(written)
    assert (snapshot(root / "users"), snapshot(root / "scratch")) == before


def test_a_project_of_another_group_gets_landlock(as_ordinary_user):
    require("landlock")
    root, rehearse = as_ordinary_user
    operations.prepare(project := root / "lab")
    give_away(project, group=4242)
    before = snapshot(project)
    source = "open('old.txt', 'a').write('x'); print(open('old.txt').read()[-1])"
    assert rehearse("python", "-c", source, cwd=project, groups=[4242])[:2] == ["landlock", "x\n"]
    assert snapshot(project) == before


def test_byte_code_is_kept_only_for_unchanged_libraries(tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir()
    monkeypatch.setattr(keeping.site, "getsitepackages", lambda: [str(library)])
    (copy := tmp_path / "copy").write_text("code")
    sources = [library / "kept.py", library / "edited.py", tmp_path / "users.py"]
    written = {str(library / "edited.py"): copy}
    for source in sources:
        source.touch()
        written[str(source.parent / "__pycache__" / f"{source.stem}.cpython-311.pyc")] = copy
    keeping.keep_byte_code(Changes(written))
    assert [path.name for path in tmp_path.rglob("*.pyc")] == ["kept.cpython-311.pyc"]


def test_compiled_byte_code_reaches_the_changes(barrier, project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    Path("helper.py").touch()
    with python("import helper") as (run, _):
        assert [path for path in run.changes().written if path.startswith(f"{project}/__pycache__/helper.")]
        assert (run.summary().written, refused(run)) == ((), [])
    assert sorted(os.listdir()) == ["helper.py", "script.py"]


def test_the_macos_profile_takes_paths_as_parameters():
    folder = '/private/var/a "folder")'
    *words, profile = macos.sandbox_prefix(Settings(folder, "sandbox-exec"))
    assert words == [macos.SANDBOX_EXEC, "-D", f"FOLDER_0={folder}", "-p"]
    assert "(deny file-write*)" in profile and "(deny network-outbound)" in profile
    assert folder not in profile and profile.count("(") == profile.count(")")
    assert "network" not in macos.sandbox_prefix(Settings(folder, "sandbox-exec", allow_network=True))[-1]
