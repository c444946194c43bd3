"""Which uploads are final, so that their refusal lets the audit pass."""

import runpy
from pathlib import Path

import pytest

from dpaudit.isolation.inside.remaining_code import cuts_off_model_code

START = """\
import json, logging, os, torch, torch.distributed as dist
from library import Trainer
model = torch.nn.Linear(1, 1)
trainer, log = Trainer(model), logging.getLogger()
def upload(*files): raise ConnectionError
def evaluate(): return model(torch.ones(1))
def finish(): dist.destroy_process_group()
"""
LIBRARY = """\
class Trainer:
    def __init__(self, model): self.parts, self.trackers = {"model": model}, []
    def step(self): self.parts["model"].train()
    def test(self): self.step()
    def close(self): self.trackers.clear()
    def push(self, send):
        send()
        self.step()
    def fit(self, callback):
        for epoch in range(2):
            self.step()
            callback()
"""
FINAL = [
    "upload(model)",
    "upload()\nprint('done'), log.info('done'), finish(), dist.barrier()",
    "upload()\nimport time\njson.dump({}, open('results.json', 'w'))",
    "upload()\ntrainer.close()",
    "trainer.push(upload)",
    "for file in 'ab': upload(file)",
    "if True:\n    upload()\nelse:\n    evaluate()",
    "def main():\n    evaluate()\n    upload()\ndef other(): evaluate()\nmain()",
]
NOT_FINAL = [
    "upload()\nmodel(torch.ones(1))",
    "upload(); evaluate()",
    "upload()\ntrainer.test()",
    "upload()\nsecond = torch.nn.Linear(1, 1)",
    "upload()\nfrom evaluation import main\nmain()",
    "upload()\nos.system('python evaluate.py')",
    "trainer.fit(upload)",
    "for epoch in range(2):\n    evaluate()\n    upload()",
    "with upload() as response:\n    evaluate()",
    "try:\n    upload()\nexcept KeyError:\n    pass\nelse:\n    evaluate()",
    "def save():\n    if True:\n        upload()\nsave()\nevaluate()",
    "def main(net):\n    upload()\n    net.eval()\nmain(model)",
    "@torch.no_grad()\ndef test(): evaluate()\nupload()\ntest()",
    "def stage(): torch.nn.Linear(1, 1)\nupload()\nstage()",
]


@pytest.mark.parametrize("ending", FINAL + NOT_FINAL)
def test_an_upload_is_final_unless_later_code_can_reach_a_model(ending, project, monkeypatch):
    (libraries := project / "site-packages").mkdir()
    (libraries / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(libraries)
    Path("train.py").write_text(START + ending)
    with pytest.raises(ConnectionError) as raised:
        runpy.run_path(str(project / "train.py"))
    error = raised.value.with_traceback(raised.tb.tb_next)  # without this test's frame
    assert cuts_off_model_code(error) == (ending in NOT_FINAL)
