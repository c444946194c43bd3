"""How many of the labelled DataParallel cases get a finding, the right rule first, and the right line."""

import warnings
from collections import Counter
from pathlib import Path

import dpaudit
from tests.dp.models import CASE_NAMES, FAULTY_CASES, build_case, load_case


def main() -> None:
    warnings.simplefilter("ignore")
    tally: Counter[str] = Counter()
    for name in FAULTY_CASES:
        case, findings = load_case(name), dpaudit.audit(**build_case(name, "faulty")).findings
        tally["caught"] += bool(findings)
        tally["named"] += any(finding.rule in case.RULES for finding in findings[:1])
        tally["marked"] += "# culprit" in Path(case.__file__).read_text()
        tally["located"] += any(found.location and "# culprit" in found.location.source for found in findings)
    passed = sum(dpaudit.audit(**build_case(name, "mended")).ok for name in CASE_NAMES)
    faulty = len(FAULTY_CASES)
    print("| Caught | First finding right | Line right | Correct models passed |\n|" + " --- |" * 4)
    print(
        f"| {tally['caught']} of {faulty} | {tally['named']} of {faulty} | {tally['located']} of {tally['marked']} "
        f"| {passed} of {len(CASE_NAMES)} |"
    )


if __name__ == "__main__":
    main()
