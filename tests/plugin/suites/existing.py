"""A suite that was written for a machine with several GPUs."""

import unittest

import pytest
import torch
from models import Classifier, batch, call_a_faulty_model
from torch import nn

import dpaudit

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def test_conftest_saw_the_gpus(gpus_at_import):
    assert gpus_at_import == 3


def test_sound(sound):
    output = sound(batch())
    output.sum().backward()
    assert output.shape == (6, 10) and sound.device_ids == [0, 1, 2]


def test_sound_again(sound):
    assert sound(batch()).device == torch.device("cuda", 0)


def test_faulty(faulty):
    assert faulty(batch()).isfinite().all()


def test_same_faulty_model(faulty):
    assert faulty(batch()).isfinite().all()


def test_warning():
    assert nn.DataParallel(nn.BatchNorm1d(10)).cuda()(batch()).isfinite().all()


class Case(unittest.TestCase):
    def test_in_a_unittest_case(self):
        self.assertEqual(call_a_faulty_model().dim(), 2)

    def test_with_a_skipped_subtest(self):
        with self.subTest():
            call_a_faulty_model()
        with self.subTest():
            self.skipTest("not here")


def test_expects_bad_input_to_raise(sound):
    with pytest.raises(RuntimeError):
        sound(batch()[..., :1])


def test_never_split(sound):
    assert len(sound(batch()[:1])) == 1


@pytest.fixture(scope="module")
def output():
    return call_a_faulty_model()


def test_fault_in_setup(output):
    assert output.dim() == 2


def test_fault_in_teardown(request):
    request.addfinalizer(call_a_faulty_model)


def test_fails_by_itself(faulty):
    assert len(faulty(batch())) == 10, "its own failure"


@pytest.mark.xfail(strict=True)
def test_expected_to_fail(faulty):
    faulty(batch())


def test_skips_after_a_fault(faulty):
    faulty(batch())
    pytest.skip()


@pytest.mark.dpaudit(ignore="non-batch-split")
def test_ignored_by_mark(faulty):
    assert len(faulty(batch())) == 30


@pytest.mark.dpaudit(fail_on="never")
def test_never_fails(faulty):
    assert len(faulty(batch())) == 30


def test_expects_mixed_devices_to_raise():
    with pytest.raises(RuntimeError, match="same device"):
        batch() + batch().to("cuda:1")


def test_audits_a_faulty_model_itself():
    assert not dpaudit.audit(Classifier().cuda(), batch()).ok


def test_after_the_faulty_ones(sound, dpaudit_watch):
    sound(batch())
    assert [(call.replicas, call.count) for call in dpaudit_watch.report.calls] == [(3, 1)]


def test_compiles():
    assert torch.compile(torch.neg, disable=True)(torch.ones(())) == -1
