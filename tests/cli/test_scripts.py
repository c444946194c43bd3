"""Whole scripts, written for several GPUs and run unmodified."""

from pathlib import Path

import pytest
import torch

from dpaudit import Report
from tests import warm

SCRIPTS = Path(__file__).parent / "scripts"


def report():
    return Report.from_json(Path("report.json").read_text())


def losses(result):
    assert result.returncode == 0, result.stderr
    return [float(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("loss")]


def test_the_time_major_lstm(run):
    result = run("--gpus", 3, "--json", "report.json", SCRIPTS / "time_major_lstm.py")
    assert (result.returncode, result.stdout) == (1, "rows 30\n")
    assert result.stderr.count("error[") == 1
    (finding,) = report().findings
    assert (finding.rule, finding.location.source) == ("non-batch-split", "_, (h, _) = self.lstm(x)")
    assert [call.count for call in report().calls] == [3]


def test_the_mended_lstm(run):
    result = run("--gpus", 3, SCRIPTS / "time_major_lstm.py", "--mended")
    assert (result.returncode, result.stdout) == (0, "rows 10\n")


def test_a_classifier_with_mixed_precision_resumes_where_it_stopped(run):
    def train(epochs, checkpoint):
        return losses(run("--gpus", 4, SCRIPTS / "classifier.py", "--epochs", epochs, "--checkpoint", checkpoint))

    whole = train(2, "whole.pt")
    assert len(whole) == 6
    assert whole[-1] < whole[0]
    assert train(1, "parts.pt") + train(2, "parts.pt") == pytest.approx(whole, rel=1e-3)
    assert torch.load("parts.pt", weights_only=True)["epoch"] == 2


def test_a_gan_has_two_models_and_the_losses_of_one_device(run):
    split = losses(run("--gpus", 2, "--json", "report.json", SCRIPTS / "gan.py"))
    assert split == pytest.approx(losses(warm.run(SCRIPTS / "gan.py")), rel=1e-3)
    counts = dict.fromkeys(("Generator", "Discriminator"), 0)
    for call in report().calls:
        counts[call.model] += call.count
    assert counts == {"Generator": 4, "Discriminator": 12}


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers refuses to resume with an older torch")
def test_trainer_trains_evaluates_and_saves(run):
    pytest.importorskip("accelerate")
    result = run("--gpus", 3, "--fail-on", "error", "--json", "report.json", SCRIPTS / "trainer.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("gpus 3 steps 10 rows 12\nreloaded on cuda:1\n")
    assert {call.training for call in report().calls} == {True, False}
    assert Path("final/model.safetensors").exists()


# The script's --float32 losses under real nn.DataParallel, with device_ids=[0, 0, 0] on an H200 and torch 2.11.
RECORDED = [1.340407, 1.311703, 1.271663, 1.245731, 1.224914, 1.196612]


def test_losses_are_those_recorded_on_a_gpu(run):
    assert losses(run("--gpus", 3, SCRIPTS / "classifier.py", "--float32")) == pytest.approx(RECORDED, abs=5e-6)


@pytest.mark.gpu
def test_losses_are_those_of_real_data_parallel(run, python, monkeypatch):
    script = [SCRIPTS / "classifier.py", "--float32", "--checkpoint"]
    real = losses(python(*script, "real.pt", "--device-ids", 0, 0, 0))
    assert losses(run("--gpus", 3, *script, "on_gpu.pt")) == pytest.approx(real, abs=5e-6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert losses(run("--gpus", 3, *script, "on_cpu.pt")) == pytest.approx(real, abs=5e-6)
