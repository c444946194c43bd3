"""A suite that knows of dpaudit, and is run without its options."""

import pytest
import torch
from models import Classifier, batch, call_a_faulty_model
from torch import nn

import dpaudit


def test_fixture_alone(dpaudit_watch):
    call_a_faulty_model()


def test_fixture_asked_for_late(request):
    request.getfixturevalue("dpaudit_watch")
    call_a_faulty_model()


@pytest.mark.dpaudit(gpus=2)
def test_mark_alone(faulty):
    faulty(batch())


@pytest.mark.dpaudit(gpus=2, fail_on="never")
def test_reads_the_report(dpaudit_watch, faulty):
    assert len(faulty(batch())) == 20
    assert [finding.rule for finding in dpaudit_watch.report.findings] == ["non-batch-split"]


@pytest.mark.dpaudit(gpus=2, ignore=["per-replica-norm"])
class TestMarks:
    @pytest.mark.dpaudit(gpus=3, ignore="non-batch-split")
    def test_marks_add_up(self):
        assert len(call_a_faulty_model()) == 30
        nn.DataParallel(nn.BatchNorm1d(10)).cuda()(batch())


@pytest.mark.dpaudit(gpu=2)
def test_unknown_keyword():
    pass


@pytest.mark.dpaudit(ignore="lost-stat")
def test_unknown_rule():
    pass


def test_the_gpus_are_gone():
    assert torch.cuda.device_count() == 0
    call_a_faulty_model()


def test_assertion():
    dpaudit.assert_parallel_safe(Classifier(), batch())
