"""What an isolated run reads from its environment, and the variables that it is given."""

import os
from collections.abc import Iterable, Mapping

from dpaudit.isolation.settings import TEMPORARY, Settings

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Without these, loading a cached model would first try the Hub, and wait for it.
_CACHED_MODELS_ONLY = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"), "1")
# Compilers and GPU drivers write to these, and have no private view.
_COMPILER_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "PYTORCH_KERNEL_CACHE_PATH",
)
_WORLD_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_JOB_IDS = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")


def variables_for(settings: Settings) -> dict[str, str]:
    """Return the variables to add to the command's environment."""
    variables = _TRACKERS_OFF | {"MLFLOW_TRACKING_URI": f"sqlite:///{settings.path(TEMPORARY, 'mlflow.db')}"}
    if settings.barrier != "none" and not settings.allow_network:
        variables |= _CACHED_MODELS_ONLY
    if settings.has_private_network:
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if settings.has_private_view:
        variables["TMPDIR"] = settings.path(TEMPORARY)
        variables |= {name: settings.path(TEMPORARY, name.lower()) for name in _COMPILER_CACHES}
    return variables


def outer_job(environment: Mapping[str, str]) -> str | None:
    """If torchrun, srun or mpirun started this process as a rank, return a text that all the job's ranks share."""
    has_peers = any(environment.get(name, "1") != "1" for name in _WORLD_SIZES)
    if has_peers or "TORCHELASTIC_RUN_ID" in environment:
        return repr([environment.get(name) for name in _JOB_IDS])
    return None


def named_paths(command: Iterable[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """Return the paths at which the command is likely to write, with links resolved. They need not exist."""
    words = [word.rpartition("=")[2] for word in command]
    paths = [word for word in (*words, *environment.values()) if os.sep in word and os.pathsep not in word]
    with os.scandir() as entries:
        paths += [entry.path for entry in entries if entry.is_symlink()]  # as `runs`, on a larger disk
    paths += [os.curdir, "~", "~/.cache", "/var/tmp"]
    return tuple({os.path.realpath(os.path.expanduser(path)) for path in paths})
