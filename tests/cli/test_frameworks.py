"""Lightning, accelerate and Trainer scripts, each correct and with a planted fault, on two virtual GPUs."""

from pathlib import Path

import pytest
import torch

from dpaudit import Report
from tests.distributed.jobs import free_port

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def audit(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # where accelerate looks for the user's own settings

    def audit(*words):
        result = run("--gpus", 2, "--json", "report.json", *words)
        report = Report.from_json(Path("report.json").read_text())
        assert {call.rank for call in report.calls} == {0, 1}, result.stderr
        assert result.stderr.count("dpaudit: your code") == 1, result.stderr
        return result, [finding for finding in report.findings if finding.severity != "info"]

    return audit


def test_lightning_starts_its_own_ranks(audit):
    pytest.importorskip("lightning")
    result, _ = audit(SCRIPTS / "lightning_ddp.py")
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} on cuda:{rank} with nccl" in result.stdout for rank in (0, 1))


def test_lightning_without_its_sampler_in_short_epochs_that_validate(audit):
    pytest.importorskip("lightning")
    result, findings = audit("--ranks", 2, "--quick", SCRIPTS / "lightning_ddp.py", "--faulty", "--long")
    assert (result.returncode, findings[0].rule) == (1, "duplicate-data"), result.stderr
    assert result.stdout.count("rank 0 on") == 4  # the first two, the one that logs at step 50, and the last


def test_accelerate_under_its_own_launcher(audit):
    pytest.importorskip("accelerate")
    launcher = ["-m", "accelerate.commands.accelerate_cli", "launch", "--multi_gpu", "--main_process_port", free_port()]
    result, _ = audit(*launcher, SCRIPTS / "accelerate_loop.py")
    assert (result.returncode, result.stdout) == (0, "nccl (13, 3) cuda:0\n"), result.stderr


def test_accelerate_gathering_on_one_rank_is_ended(audit):
    pytest.importorskip("accelerate")
    result, findings = audit("--ranks", 2, SCRIPTS / "accelerate_loop.py", "--faulty")
    assert result.returncode == 1, result.stderr
    assert [finding.rule for finding in findings] == ["collective-mismatch"], result.stderr
    assert "# culprit" in findings[0].location.source


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers needs a newer torch")
@pytest.mark.parametrize(
    ("options", "rules"), [([], []), (["--faulty"], ["duplicate-data"])], ids=["correct", "faulty"]
)
def test_trainer(audit, options, rules):
    pytest.importorskip("accelerate")
    result, findings = audit("--ranks", 2, SCRIPTS / "trainer_ddp.py", *options)
    assert (result.returncode, [finding.rule for finding in findings]) == (len(rules), rules), result.stderr
    assert result.stdout.endswith("nccl (5, 12, 50)\n")
