"""``dpaudit check``: one model, built from its source, on random inputs."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

from dpaudit.cli import notation, output
from dpaudit.cli.output import ExitStatus, UsageError
from dpaudit.cli.progress import Progress
from dpaudit.core import trees
from dpaudit.core.paths import OUTPUT
from dpaudit.processes import script
from dpaudit.processes.model_loading import build_model
from dpaudit.report import wording
from dpaudit.report.report import Report


def main(args: Namespace) -> ExitStatus:
    """Build and audit the model, print and save the report, and return the exit status."""
    _check_combination(args)
    torch.manual_seed(0)
    try:
        inputs, named_inputs = _as_call("--input", ((spec.name, _random_tensor(spec)) for spec in args.input))
        # stdout is the report's
        with redirect_stdout(sys.stderr), Progress(args, f"auditing {args.target}") as progress:
            model = _build(args)
            report = _audit(model, inputs, named_inputs, args, progress)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from None
    except SystemExit as error:
        script.print_traceback(error)
        raise UsageError("nothing could be audited: the model's forward calls sys.exit") from None
    output.show(report, sys.stdout)
    output.save(report, args)
    return output.status_of(report, args.fail_on)


def _check_combination(args: Namespace) -> None:
    """Refuse options that do not go together."""
    if args.save_repro and not args.compare_devices:
        raise UsageError("--save-repro needs --compare-devices")
    given = {"--replicas": args.replicas, "--dim": args.dim, "--batch-dims": args.batch_dims}
    given |= {"--sweep": args.sweep or None, "--layers": args.layers or None, "--reduce": args.reduce}
    if args.compare_devices and (unused := [option for option, value in given.items() if value is not None]):
        raise UsageError(f"--compare-devices does not split the batch, so it takes no {wording.listing(unused)}")


def _audit(
    model: Any, inputs: tuple[Any, ...], named_inputs: dict[str, Any], args: Namespace, progress: Progress
) -> Report:
    if args.eval and isinstance(model, torch.nn.Module):
        model.eval()
    if args.compare_devices:
        from dpaudit.api.compare_devices import compare_devices

        return compare_devices(model, inputs, named_inputs, ignore=args.ignore, save_repro=args.save_repro)
    from dpaudit.dp.example_audit import ExampleAudit

    loss_fn = partial(_reduced, args.reduce) if args.reduce else None
    example = ExampleAudit(model, inputs, named_inputs, args.replicas, args.dim, args.batch_dims, args.ignore, loss_fn)
    return example.report(args.sweep, args.layers, progress.swept)


def _reduced(method: str, model_output: Any) -> torch.Tensor:
    """Return the total of an output's tensors that have a gradient, each reduced by ``mean`` or by ``sum``."""
    tensors = trees.tensors(model_output, OUTPUT).values()
    terms = [getattr(tensor, method)() for tensor in tensors if tensor.requires_grad]
    if not terms:
        raise ValueError("--reduce needs a model that returns a loss, but no output has a gradient")
    return sum(terms[1:], terms[0])


def _as_call(what: str, values: Iterable[tuple[str | None, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Sort (name or None, value) pairs into positional and keyword arguments."""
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
    source, name, inline_arguments = notation.target(args.target)
    return build_model(source, name, *_as_call("the constructor's argument", [*inline_arguments, *args.arg]))
