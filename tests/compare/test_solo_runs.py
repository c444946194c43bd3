"""From what a script asks for in solo runs to the verdict. No job is started."""

from argparse import Namespace

import pytest

from dpaudit.compare.evidence import Constant, Constants, Crash
from dpaudit.compare.reference import one_device
from dpaudit.compare.solo import counts, crashes
from dpaudit.compare.solo.runs import SoloOutcome
from dpaudit.compare.solo.task import CountTask, Observed
from dpaudit.compare.solo.variables import with_ones
from tests.compare.test_verdict import LINE, evidence, faults, report_of

HALVED = Constant(2, LINE)
SCRIPTS = {  # from the values of two variables, each gives the size of the process group and the line's divisors
    "loss / world_size": (lambda world_size, epochs: (world_size, {world_size}), "failed"),
    "(a + b) / 2": (lambda world_size, epochs: (world_size, {2}), "passed"),
    "both on one line": (lambda world_size, epochs: (world_size, {world_size, 2}), "inconclusive"),
    "another variable": (lambda world_size, views: (world_size, {views}), "inconclusive"),
    "a count that is out of reach": (lambda *unused: (2, {2}), "inconclusive"),
    "a script that refuses one process": (lambda world_size, epochs: (0, set()), "inconclusive"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_divisor_is_the_process_count_if_one_variable_changes_both(name):
    script, verdict = SCRIPTS[name]

    def outcome(task):
        world_size, divisors = script(*(1 if task.count.variable in (None, index) else 2 for index in range(2)))
        return SoloOutcome(False, {}, Observed(0, world_size, 2, frozenset(divisors)))

    measured = evidence(believed_ranks=2, constants=Constants(world_size=HALVED, loss_divisor=HALVED))
    report = report_of(counts.settled(measured, lambda *tasks: list(map(outcome, tasks))))
    assert report.verdict == verdict and [found.location for found in report.findings] == [LINE] * (verdict != "passed")


@pytest.mark.parametrize("variable, expected", [(None, [1, 1, 1, 1]), (1, [2, 1, 2, 2]), (3, [2, 2, 2, 1])])
def test_variables_are_arguments_their_fields_and_globals(variable, expected):
    scope, options, config = {"WORLD_SIZE": 2}, Namespace(gpus=2, lr=2.0, epochs=3), {"ranks": 2}
    args, found = with_ones(eval("lambda: None", scope), (2, options, config, options), CountTask(2, LINE, variable))
    assert found == 4 and [args[0], options.gpus, config["ranks"], scope["WORLD_SIZE"]] == expected
    assert (options.lr, options.epochs) == (2.0, 3)


@pytest.mark.parametrize("wanted, rules", [(2, ["output-mismatch"]), (4, [])])
def test_a_crash_for_lack_of_devices_is_no_finding(wanted, rules):
    outcome = SoloOutcome(False, {}, Observed(devices=wanted))
    report = report_of(crashes.settled(evidence(crash=Crash("error", LINE)), 2, lambda task: [outcome]), is_cut=True)
    assert faults(report) == rules and ("asks for 4 devices" in str(report.not_checked)) == (not rules)


@pytest.mark.parametrize(
    "devices, needed", [(4, 4), ("4", 4), ([2, 3], 4), ("2,3", 4), ([0], 1), ("auto", 0), (None, 0)]
)
def test_the_devices_that_lightning_is_asked_for(devices, needed):
    assert one_device._devices_needed(devices) == needed
