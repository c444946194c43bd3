"""Saves a script and tensors that repeat one operation on both devices, with nothing but torch."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch

from dpaudit.core.torch_private import operators as private_operators
from dpaudit.ops.evidence import Discrepancy
from dpaudit.ops.replay.copies import distinct_elements
from dpaudit.ops.replay.op_call import OpCall

_SCRIPT = '''\
"""Runs one operation on the CPU and the GPU, from the same values in the same memory layout.

Exits with status 1 if the two differ. A custom operator must be imported first.
"""

import sys
from pathlib import Path

import torch

OPERATOR = {operator}
WITH_GRADIENTS = {with_gradients}
TOLERANCES = {tolerances}  # of the result that differed


def run(device):
    saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    t = [tensor(entry, device) for entry in saved]
    returned = OPERATOR(
{arguments}
    )
    items = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    results = {{f"output {{at}}" if len(items) > 1 else "output": item for at, item in enumerate(items)}}
    results = {{name: item for name, item in results.items() if torch.is_tensor(item)}}
    inputs = {{entry["name"]: value for entry, value in zip(saved, t)}}
    if WITH_GRADIENTS:
        outputs = [item for item in results.values() if item.requires_grad]
        starts = [torch.randn(item.shape, generator=torch.Generator().manual_seed(0)).to(item) for item in outputs]
        torch.autograd.backward(outputs, starts)
        results.update({{f"gradient of {{name}}": value.grad for name, value in inputs.items()}})
    return {{**inputs, **results}}


def tensor(entry, device):
    values, device = entry["values"], "cpu" if entry["on_host"] else device
    memory = torch.zeros(entry["storage_elements"], dtype=values.dtype, device=device)
    memory.as_strided(values.shape, entry["strides"], entry["offset"]).copy_(values)
    view = memory.as_strided(entry["shape"], entry["strides"], entry["offset"])
    return view.requires_grad_(entry["requires_grad"])


def main(device="cuda"):
    cpu, other = run("cpu"), run(device)
    agree = True
    for name, tolerance in TOLERANCES.items():
        ours, theirs = cpu[name].detach(), other[name].detach().cpu().to(cpu[name].dtype)
        try:
            torch.testing.assert_close(theirs, ours, rtol=0, atol=tolerance, equal_nan=True)
        except AssertionError as error:
            agree = False
            print(f"{{name}} differs between cpu and {{device}}: {{error}}")
    if agree:
        print(f"cpu and {{device}} agree")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
'''


def save(op_call: OpCall, gap: Discrepancy | None, folder: Path) -> Path:
    """Write ``repro_<number>_<operation>.py`` and a ``.pt`` file beside it, under a number that is not yet taken."""
    saved: list[dict[str, Any]] = []

    def source(name: str, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            saved.append(_entry(name, value, op_call))
            return f"t[{len(saved) - 1}]"
        if isinstance(value, list | tuple):
            return f"[{', '.join(source(f'{name}[{index}]', item) for index, item in enumerate(value))}]"
        return "device" if name == "device" else _literal(value)

    lines = {name: source(name, value) for name, value in op_call.arguments.items()}
    args, kwargs = private_operators.as_call(op_call.op, lines)
    comments = [f"{text},  # {name}" for name, text in zip(lines, args, strict=False)]
    script = _SCRIPT.format(
        operator=f"torch.ops.{op_call.op}",
        with_gradients=bool(gap and gap.result.startswith("gradient")),
        tolerances=f"{{{gap.result!r}: {_literal(gap.tolerance)}}}" if gap else "{}",
        arguments="\n".join(
            " " * 8 + line for line in [*comments, *(f"{keyword}={text}," for keyword, text in kwargs.items())]
        ),
    )
    folder.mkdir(parents=True, exist_ok=True)
    stems = (f"repro_{number}_{re.sub('[^a-zA-Z0-9]+', '_', op_call.name).strip('_')}" for number in itertools.count(1))
    stem = next(stem for stem in stems if not any(folder.glob(f"{stem}.*")))
    torch.save(saved, folder / f"{stem}.pt")
    (path := folder / f"{stem}.py").write_text(script, encoding="utf-8")
    return path


def _entry(name: str, tensor: torch.Tensor, op_call: OpCall) -> dict[str, Any]:
    values = distinct_elements(tensor.detach()).resolve_conj().resolve_neg()
    return {
        "name": name,
        "values": values.cpu().clone(memory_format=torch.contiguous_format),  # not the storage, which may be huge
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "offset": tensor.storage_offset(),
        "storage_elements": tensor.untyped_storage().nbytes() // tensor.element_size(),
        "requires_grad": op_call.with_gradients and tensor.requires_grad,
        "on_host": op_call.needs_host(name, tensor),
    }


def _literal(value: Any) -> str:
    if isinstance(value, float | complex) and "n" in repr(value):  # inf and nan
        return f"{type(value).__name__}({str(value)!r})"
    return repr(value)
