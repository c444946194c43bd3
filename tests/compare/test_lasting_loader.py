"""Loaders that never end and define their own ``__len__``, as YOLOv5's and timm's do."""

from dpaudit.compare.driver import Comparison
from dpaudit.processes.plan import Jumps, Plan, Script
from tests import warm
from tests.compare.conftest import SCRIPTS, assert_equal, on_ranks


def test_an_epoch_has_the_ranks_steps_on_one_device_too():
    report = on_ranks("lasting_loader.py")
    assert_equal(report, steps=6)
    assert (report.coverage.evaluations, len(report.coverage.metrics)) == (2, 1), report


def test_it_has_under_quick():
    with warm.jobs():
        script = Script(str(SCRIPTS / "lasting_loader.py"), ("long",))
        report = Comparison(script, Plan(quick=Jumps()), 2).run().report
    assert report.ok and "equal one device's" in report.compared and report.coverage.evaluations == 3, report
