"""Rules on code that treats the wrapper as the model."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from dpaudit.report import wording
from dpaudit.report.catalog import finding
from dpaudit.report.records import Finding, Location

_RULE = "wrapper-misuse"
_UNWRAP = "model.module if isinstance(model, nn.DataParallel) else model"


def read_on_wrapper(name: str, model: str, location: Location | None) -> Finding:
    """Return the finding for reading the model's attribute on its DataParallel."""
    return finding(
        _RULE,
        f"{name} is read on the DataParallel, but belongs to the {model} inside it",
        path=name,
        location=location,
        notes=["a DataParallel does not pass attributes on, so this raises AttributeError"],
        help=f"write .module.{name}; in code that may not wrap, take the model as\n{_UNWRAP}",
    )


def handled(error: Finding) -> Finding:
    """Return an error lowered to info, because the script caught the exception."""
    return replace(error, severity="info", notes=(*error.notes, "the script caught that and went on"))


def set_on_wrapper(name: str, model: str, location: Location | None) -> Finding:
    """Return the finding for setting the model's attribute on its DataParallel."""
    return finding(
        _RULE,
        f"{name} is set on the DataParallel, and the {model} inside it does not see that",
        path=name,
        location=location,
        notes=["nothing is raised, and the model goes on with its own value"],
        help=f"set .module.{name}; in code that may not wrap, take the model as\n{_UNWRAP}",
    )


def bare(key: str) -> str:
    """Return a state_dict key without the ``module.`` that wrappers add."""
    *owners, name = key.split(".")
    return ".".join([*(owner for owner in owners if owner != "module"), name])


def keys_apart_by_wrapper(missing: Collection[str], unexpected: Collection[str]) -> list[tuple[str, str]]:
    """Return the pairs of a model's key and a checkpoint's that differ only in ``module.``."""
    given = {bare(key): key for key in unexpected if isinstance(key, str)}
    return [(key, given[bare(key)]) for key in missing if bare(key) in given]


def unloaded(pairs: Sequence[tuple[str, str]], model: str, raised: bool, location: Location | None) -> Finding:
    """Return the finding for a checkpoint whose keys differ from the model's by ``module.``."""
    wanted, given = pairs[0]
    if len(given) > len(wanted):
        advice = 'save .module.state_dict(), or strip the prefix: {k.removeprefix("module."): v for k, v in ...}'
    else:
        advice = "load the weights before wrapping the model, or call .module.load_state_dict"
    return finding(
        _RULE,
        f'{wording.count(len(pairs), "key")} of {model} cannot be loaded, because of a wrapper\'s "module." prefix',
        location=location,
        notes=[
            f"the checkpoint has {given!r}, and the model wants {wanted!r}",
            "" if raised else "with strict=False nothing is raised, and those weights stay as they were",
        ],
        help=advice,
    )


def never_called(model: str, devices: int, trains: bool, built: Location | None, location: Location | None) -> Finding:
    """Return the finding for a model that runs directly while its DataParallel is never called."""
    return finding(
        _RULE,
        f"the DataParallel around {model} is never called, so one of its {devices} GPUs does all the work",
        severity="warning" if trains else "info",
        location=location,
        notes=[f"here the {model} inside it runs directly", built and f"the wrapper is created at {built}"],
        help="call the wrapper, which splits only what goes through forward: model = nn.DataParallel(model); model(x)",
    )


def weights_elsewhere(name: str, device: str, first: str, location: Location | None) -> Finding:
    """Return the finding for a weight that is not on ``device_ids[0]``."""
    return finding(
        _RULE,
        f"{name} is on {device}, but DataParallel needs every weight on device_ids[0], which is {first}",
        path=name,
        location=location,
        help=f'move the model there before the call: model.to("{first}")',
    )
