"""Takes each name that dpaudit looks up or patches away from torch in turn, and prints the outcomes as JSON.

The names are found by watching dpaudit at work, so new ones are covered by themselves. Run it as a program: it changes
torch and imports dpaudit many times, in forked processes.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import pkgutil
import sys
import traceback
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
import torch._dynamo  # every optimizer imports it
import torch.distributed as dist
from torch import nn

import dpaudit

ROOT = Path(dpaudit.__file__).parent
MODULES = [
    ".".join(("dpaudit", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if path.stem not in ("__main__", "sitecustomize", "pytest_plugin")
]

# Patched names that dpaudit also subclasses, or keys tables by, as it is imported.
BASIC = [
    *(("torch", "", name) for name in ("Generator", "Stream", "multinomial", "randint", "randperm")),
    ("torch.cuda", "", "Stream"),
]


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.randn(8, 3), 4):
        nn.functional.mse_loss(model(batch.to(device)), torch.zeros(4, 2, device=device)).backward()
        optimizer.step()


def audit():
    return sys.modules["dpaudit"].audit(nn.Linear(3, 2), torch.randn(4, 3))


def data_parallel():
    with sys.modules["dpaudit"].watch(gpus=2, check_ops=True, on_finding="record") as watcher:
        train(nn.DataParallel(nn.Linear(3, 2).cuda()), "cuda")
    return watcher.report


def ddp():
    with sys.modules["dpaudit"].watch(on_finding="record") as watcher:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            train(nn.parallel.DistributedDataParallel(nn.Linear(3, 2)), "cpu")
        finally:
            dist.destroy_process_group()
    return watcher.report


def idle():
    """Opens the patches, and uses none."""
    with sys.modules["dpaudit"].watch(gpus=2, on_finding="record") as watcher:
        pass
    return watcher.report


SCRIPTS = (audit, data_parallel, ddp)


def outcome_of(script):
    try:
        report = script()
    except Exception as error:
        return {"raised": type(error).__name__, "message": str(error), "traceback": traceback.format_exc(-4)}
    skips = [[skip.kind, str(skip)] for skip in report.not_checked]
    return {
        "verdict": report.verdict,
        "not_checked": skips,
        "findings": [finding.message for finding in report.findings],
    }


def forked(function, *args):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def answer():
        try:
            sender.send(function(*args))
        except Exception:
            sender.send({"crashed": traceback.format_exc(-4)})

    process = multiprocessing.get_context("fork").Process(target=answer)
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def forget_dpaudit():
    for name in [name for name in sys.modules if name.partition(".")[0] == "dpaudit"]:
        del sys.modules[name]
    importlib.import_module("dpaudit")


def import_everything():
    for name in MODULES:
        importlib.import_module(name)


@contextmanager
def hidden(*paths):
    """Lookups do not find these names, or anything in them. torch goes on using them, as after a renaming."""
    resolve = pkgutil.resolve_name

    def resolve_others(name):
        if any(f"{name}.".startswith(f"{path}.") for path in paths):
            raise AttributeError(name)
        return resolve(name)

    with mock.patch.object(pkgutil, "resolve_name", resolve_others):
        yield


def discover():
    """Return the paths that are looked up, the required ones, and the other patched names as (module, class, name)."""
    forget_dpaudit()
    with mock.patch.object(pkgutil, "resolve_name", wraps=pkgutil.resolve_name) as resolve:
        lookup = importlib.import_module("dpaudit.core.torch_private.lookup")
        with mock.patch.object(lookup, "required", wraps=lookup.required) as required:
            import_everything()
    paths = {call.args[0] for call in resolve.call_args_list}
    paths = {path for path in paths if not lookup.is_missing(lookup.find(path))}
    declared = {(id(lookup.find(path.rpartition(".")[0])), path.rpartition(".")[2]) for path in paths if "." in path}
    patched = sys.modules["dpaudit.core.patches"].patched
    with mock.patch.object(patched, "_open", autospec=True, side_effect=patched._open) as opened:
        for script in SCRIPTS:
            script()
    names = set()
    for patch in (call.args[1] for call in opened.call_args_list):
        owner = patch.owner
        is_module = isinstance(owner, ModuleType)
        module = owner.__name__ if is_module else owner.__module__
        if module.partition(".")[0] == "torch" and (id(owner), patch.name) not in declared and not patch.is_new:
            names.add((module, "" if is_module else owner.__name__, patch.name))
    return sorted(paths), sorted(call.args[0] for call in required.call_args_list), sorted(names)


def without_lookup(path, scripts):
    with hidden(path):
        forget_dpaudit()
        return {script.__name__: outcome_of(script) for script in scripts}


def import_without_any(paths):
    with hidden(*paths):
        forget_dpaudit()
        import_everything()
    return {}


@contextmanager
def deleted(module, class_name, name):
    """Really takes the attribute away, unless it is inherited."""
    owner = getattr(sys.modules[module], class_name) if class_name else sys.modules[module]
    with ExitStack() as undo:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
            delattr(owner, name)
        yield


def without_each_patched(names):
    """One process serves for all of them, since patches look for their names whenever they are opened."""
    lookup, outcomes = sys.modules["dpaudit.core.torch_private.lookup"], {}
    for name in names:
        with deleted(*name), mock.patch.multiple(lookup, _lost={}, _last_needed={}):
            outcomes[".".join(filter(None, name))] = outcome_of(idle)
    return outcomes


def import_without_any_patched(names):
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(deleted(*name))
        forget_dpaudit()
        import_everything()
    return {}


def without_basic(name):
    with deleted(*name):
        forget_dpaudit()
        return outcome_of(idle)


def main():
    compile_once = functools.cache(
        lambda path, get_code=SourceFileLoader.get_code: get_code(SourceFileLoader("", path), "")
    )
    SourceFileLoader.get_code = lambda loader, name: compile_once(loader.path)
    import_everything()  # and with it the other libraries, once for all forks
    train(nn.Linear(3, 2), "cpu")
    gc.freeze()
    gc.disable()
    paths, required, patched = forked(discover)
    for module, _, _ in patched:
        importlib.import_module(module)
    not_basic = [name for name in patched if name not in BASIC]
    # Public owners such as `torch.nn.Module` are looked up too, but only for their attributes.
    private = [path for path in paths if "._" in path.replace(".__", "") and path not in (*required, "torch._C")]
    results = {
        "intact": forked(without_lookup, "nothing", (*SCRIPTS, idle)),
        "imports": [forked(import_without_any, [*private, *required]), forked(import_without_any_patched, not_basic)],
        "basic": [forked(without_basic, name) for name in BASIC],
        "required": {path: forked(without_lookup, path, [data_parallel]) for path in required},
        "private": {path: forked(without_lookup, path, SCRIPTS) for path in private},
        "patched": forked(without_each_patched, patched),
    }
    gc.unfreeze()  # or else Triton reports leaks at exit
    print(json.dumps(results))


if __name__ == "__main__":
    main()
