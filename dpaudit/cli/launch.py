"""``dpaudit run --ranks N``: the same command in N processes, through torch's launcher on loopback."""

import os
import socket
import tempfile
from argparse import Namespace
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from dpaudit.cli.output import ExitStatus, UsageError

_LOOPBACK = "127.0.0.1"


def launch(args: Namespace) -> ExitStatus:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("torchrun has started the ranks already; leave out --ranks")
    interface = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), None)
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if args.ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun's own default, which it would announce in a banner
    addresses = [f"--master-addr={_LOOPBACK}", f"--local-addr={_LOOPBACK}", f"--master-port={_free_port()}"]
    job = torchrun.parse_args([f"--nproc-per-node={args.ranks}", *addresses, "-m", "dpaudit"])
    with tempfile.TemporaryDirectory(prefix="dpaudit-") as folder:
        answer = Path(folder, "status")
        # Kept from torchrun's parser, which rejects some scripts' options; the launcher expands $ in what it passes on.
        job.training_script_args = [w.replace("$", "$$") for w in ("run", f"--status-file={answer}", *args.argv[1:])]
        job.log_dir = folder
        try:
            torchrun.run(job)
        except (ChildFailedError, SignalException):
            return ExitStatus.SCRIPT_FAILED
        return ExitStatus(int(answer.read_text())) if answer.exists() else ExitStatus.OK


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]
