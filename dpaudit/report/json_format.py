"""Writes and reads a report's JSON, which every later release must be able to open."""

import json
from dataclasses import asdict

from dpaudit.report.decoding import decode
from dpaudit.report.records import Results

SCHEMA_VERSION = 1


def dumps(results: Results) -> str:
    """Return the JSON text, with the verdict and the first call's tensors added for other programs to read."""
    derived = {
        "inputs": [asdict(record) for record in results.inputs],
        "outputs": [asdict(record) for record in results.outputs],
    }
    head = {"schema_version": SCHEMA_VERSION, "ok": results.ok, "verdict": results.verdict}
    return json.dumps({**head, **asdict(results), **derived}, indent=1)


def loads(text: str | bytes) -> Results:
    """Return the results in a JSON text. Raises ValueError if it is damaged, or from a newer schema."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not a dpaudit report: the JSON is damaged ({error})") from None
    version = data.get("schema_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("not a dpaudit report: it has no valid schema_version")
    if version > SCHEMA_VERSION:
        raise ValueError(
            f"the report has schema_version {version}, from a newer dpaudit; this one reads up to {SCHEMA_VERSION}. "
            "Upgrade dpaudit to open it"
        )
    for name in ("findings", "calls", "not_checked", "layers"):
        # An absent list of findings must not read as a pass.
        if name not in data:
            raise ValueError(f"damaged report: {name} is missing")
    # Releases before 0.2.0 stored no version, and their reports must not take the default, which is this release's.
    return decode(Results, {"dpaudit_version": "", **data}, "report")
