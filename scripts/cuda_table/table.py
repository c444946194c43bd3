"""Turns a GPU's answers into dpaudit/virtual/cuda_table.json. Where they are unclear, the table refuses nothing."""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

TABLE = Path(__file__).parents[2] / "dpaudit" / "virtual" / "cuda_table.json"


def ran(outcome: str) -> bool:
    return not outcome.startswith("!")


def dtype_of(outcome: str) -> str | None:
    return outcome.split()[1] if ran(outcome) else None


def placement(tensors: list[Any], numbers: list[Any]) -> str | None:
    """Each row has the outcomes with all operands on the GPU, this one alone on the host, and it alone on the GPU."""

    def mostly(rows: list[Any], holds: Any) -> bool:
        return 2 * sum(map(holds, rows)) > len(rows)

    if tensors and all(ran(host) and not ran(together) for together, host, _ in tensors):
        return "on the host"
    tensors, numbers = ([row for row in rows if ran(row[0])] for rows in (tensors, numbers))
    if mostly(tensors, lambda row: ran(row[1])):
        is_ignored = mostly(tensors, lambda row: ran(row[2]) and not row[2].startswith("cuda"))
        return "anywhere" if is_ignored else "with the others or on the host"
    if mostly(numbers, lambda row: ran(row[1]) and ran(row[2]) and not row[2].startswith("cuda")):
        return "anywhere if 0-d"
    return "with the others" if numbers and not any(ran(host) for _, host, _ in numbers) else None


def autocast(row: dict[str, str]) -> str | None:
    if not ran(row["float32"]):
        return None
    if not ran(row["float32 autocast"]):
        return "refused"
    if dtype_of(row["float32 autocast"]) == "float16" != dtype_of(row["float32"]):
        return "float16" if dtype_of(row["bfloat16 autocast"]) == "float16" else "lower"
    if row["half autocast"] == row["float32"] != row["half"]:
        return "float32"
    return "promote" if "mixed" in row and ran(row["mixed autocast"]) and not ran(row["mixed"]) else None


def facts(answers: dict[str, Any]) -> dict[str, Any]:
    slots = sorted({question.split()[1] for question in answers if question.startswith(("tensor", "number"))})
    places = {slot: placement(answers.get(f"tensor {slot}", []), answers.get(f"number {slot}", [])) for slot in slots}
    policies = Counter(filter(None, map(autocast, answers.get("autocast", []))))
    if policies["refused"] < len(answers.get("autocast", [])):
        del policies["refused"]
    refused, widened = [], {}
    for question, rows in answers.items():
        kind, _, dtypes = question.partition(" ")
        if kind != "dtype" or "on the host" in places.values():
            continue
        on_cpu, on_gpu = ([outcome for outcome in side if ran(outcome)] for side in zip(*rows, strict=True))
        if not on_gpu and any("powers of two" in gpu for _, gpu in rows):  # for the samples' sizes, not their dtype
            continue
        # What the CPU refuses too matters only in half precision, which autocast makes behind the user's back.
        if not on_gpu and (on_cpu or dtypes in ("float16", "bfloat16")):
            refused.append(dtypes)
        elif any(ran(gpu) and not ran(cpu) for cpu, gpu in rows) and ("+" not in dtypes or len(on_gpu) == len(rows)):
            widened[dtypes] = dtype_of(on_gpu[0])
    found = {
        "operands": {slot: place for slot, place in places.items() if place},
        "autocast": next((policy for policy, _ in policies.most_common()), None),
        "refused": refused,
        "widened": widened,
    }
    return {name: value for name, value in found.items() if value}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path)
    recorded = json.loads(parser.parse_args().answers.read_text())
    answers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, question, rows in recorded["answers"]:
        if rows:
            answers[name][question] = rows
    lines = [f'"{name}": {json.dumps(found)}' for name in sorted(answers) if (found := facts(answers[name]))]
    head = f'{{"recorded on": {json.dumps(recorded["recorded on"])}, "functions": {{\n'
    TABLE.write_text(head + ",\n".join(lines) + "\n}}\n")
    print(f"{len(lines)} of {len(answers)} functions depart from the general rules")


if __name__ == "__main__":
    main()
