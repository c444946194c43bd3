"""A run that is stopped early still hears of the epoch's last batch."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dpaudit
from dpaudit.core.session import Session
from dpaudit.dp.live.watching import watch_data_parallel
from dpaudit.virtual.gpus import VirtualGpus
from tests.dp.models import loud


class Scaled(nn.Linear):
    def forward(self, x, scale=1):
        return super().forward(x) * scale


@pytest.mark.parametrize(
    "samples, drop_last, is_cut_short, expected",
    [(85, False, True, ["empty-replica"]), (85, True, True, []), (87, False, True, []), (85, False, False, [])],
)
def test_the_last_batch_is_foreseen_from_the_loader(samples, drop_last, is_cut_short, expected):
    with VirtualGpus(4), watch_data_parallel(session := Session(), is_cut_short=is_cut_short):
        net = nn.DataParallel(Scaled(3, 2).cuda())
        for x in DataLoader(torch.randn(samples, 3), batch_size=8, drop_last=drop_last):
            net(x.cuda(), scale=2)
            break
    report = session.report()
    assert loud(report) == expected and not report.not_checked
    assert [call.inputs[0].shape for call in report.calls] == [(8, 3)]
    assert all("5 samples" in found.notes[-1] for found in report.findings)


def test_batch_norm_is_judged_by_the_usual_batch():
    with VirtualGpus(2), watch_data_parallel(session := Session(), is_cut_short=True):
        net = nn.DataParallel(nn.BatchNorm1d(3).cuda())
        for x in DataLoader(torch.randn(70, 3), batch_size=32):
            net(x.cuda())
    assert [(found.rule, found.severity) for found in session.report().findings] == [("per-replica-norm", "info")]


@pytest.mark.parametrize("sizes, verdict", [([64, 64, 22], "passed"), ([64, *[8] * 10], "failed")])
def test_batch_norm_is_judged_by_the_usual_training_batch(sizes, verdict):
    with dpaudit.watch(gpus=4, on_finding="record") as watcher:
        net = nn.DataParallel(nn.BatchNorm1d(3).cuda())
        net.eval()(torch.randn(16, 3))
        for size in sizes:
            net.train()(torch.randn(size, 3))
    assert watcher.report.verdict == verdict
