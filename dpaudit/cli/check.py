"""``dpaudit check``: one model, built from its source, on random inputs."""

import difflib
import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from dpaudit.cli import notation, output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.processes import script
from dpaudit.report import wording
from dpaudit.report.report import Report


def main(args: Namespace) -> ExitStatus:
    _check_combination(args)
    torch.manual_seed(0)
    try:
        inputs, named_inputs = _as_call("--input", ((spec.name, _random_tensor(spec)) for spec in args.input))
        # stdout is the report's
        with redirect_stdout(sys.stderr), Progress(args, f"auditing {args.target}") as progress:
            model = _build(args)
            report = _examine(model, inputs, named_inputs, args, progress)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from None
    except SystemExit as error:
        script.print_traceback(error)
        raise UsageError("nothing could be audited: the model's forward calls sys.exit") from None
    output.show(report, sys.stdout)
    output.save(report, args)
    return output.status_of(report, args.fail_on)


def _check_combination(args: Namespace) -> None:
    if args.save_repro and not args.compare_devices:
        raise UsageError("--save-repro needs --compare-devices")
    given = {"--replicas": args.replicas, "--dim": args.dim, "--batch-dims": args.batch_dims}
    given |= {"--sweep": args.sweep or None, "--layers": args.layers or None}
    if args.compare_devices and (unused := [option for option, value in given.items() if value is not None]):
        raise UsageError(f"--compare-devices does not split the batch, so it takes no {wording.listing(unused)}")


def _examine(
    model: Any, inputs: tuple[Any, ...], named_inputs: dict[str, Any], args: Namespace, progress: Progress
) -> Report:
    if args.eval and isinstance(model, torch.nn.Module):
        model.eval()
    if args.compare_devices:
        from dpaudit.api.compare_devices import compare_devices

        return compare_devices(model, inputs, named_inputs, ignore=args.ignore, save_repro=args.save_repro)
    from dpaudit.dp.example_audit import run_audit

    settings = {name: getattr(args, name) for name in ("replicas", "dim", "batch_dims", "ignore", "sweep", "layers")}
    return run_audit(model, inputs, named_inputs, **settings, progress=progress.swept)


def _as_call(what: str, values: Iterable[tuple[str | None, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional, named = [], {}
    for name, value in values:
        if name is None:
            positional.append(value)
        elif name in named:
            raise UsageError(f"{what} {name} is given twice")
        else:
            named[name] = value
    return tuple(positional), named


def _random_tensor(spec: notation.InputSpec) -> torch.Tensor:
    dtype = vars(torch).get(spec.dtype)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"unknown dtype {spec.dtype!r}; try float32, float16, bfloat16, int64, int32 or bool")
    try:
        if dtype.is_floating_point or dtype.is_complex:
            empty = torch.empty(spec.shape, dtype=dtype)
            return empty.uniform_(*spec.values) if spec.values else empty.normal_()
        low, high = spec.values or (0, 2)  # 0 and 1 are valid as tokens, classes and masks alike
        return torch.randint(low, high, spec.shape, dtype=dtype)  # type: ignore[arg-type]
    except (RuntimeError, TypeError) as error:
        problem = wording.error(error)
        raise UsageError(f"cannot make a {spec.dtype} input of shape {spec.shape}: {problem}") from None


def _build(args: Namespace) -> Any:
    source, name, inline = notation.target(args.target)
    positional, named = _as_call("the constructor's argument", [*inline, *args.arg])
    found = _attribute(_load(source), name, source)
    if isinstance(found, torch.nn.Module):
        if positional or named:
            raise UsageError(f"{name} is a model already, so it takes no constructor arguments")
        return found
    if not callable(found):
        raise UsageError(f"{name} is of type {type(found).__name__}, not a model or something that builds one")
    with _users_code(f"building {name}", "; constructor arguments go in --arg VALUE or --arg NAME=VALUE"):
        return found(*positional, **named)


def _load(source: str) -> ModuleType:
    path = Path(os.path.expanduser(source)).absolute()
    sys.argv = [source]  # for a file that parses options as it is imported
    sys.path.insert(0, os.getcwd())
    if not path.is_file():
        if source.endswith(".py") or not all(part.isidentifier() for part in source.split(".")):
            raise UsageError(f"cannot open {source!r}: no such file")
        with _users_code(f"importing {source}"):
            return importlib.import_module(source)
    # Inside a package the file gets its full name, so that its relative imports work.
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join([*path.parent.relative_to(root).parts, path.stem])
    sys.path[:0] = [str(root)]
    sys.path.append(str(path.parent))
    name = f"{name}_checked" if name in sys.modules else name
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
    with _users_code(f"importing {source}"):
        loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str, source: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            close = difflib.get_close_matches(part, dir(found), n=1)
            hint = f"; did you mean {close[0]}?" if close else f"; it defines {wording.listing(own)}" if own else ""
            raise UsageError(f"{source} has no {name}{hint}")
        found = getattr(found, part)
    return found


@contextmanager
def _users_code(doing: str, type_error_hint: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if script.users_frames(error):
            script.print_traceback(error)
        hint = type_error_hint if isinstance(error, TypeError) else ""
        raise UsageError(f"{doing} failed with {wording.error(error)}{hint}") from None
