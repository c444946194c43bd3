import os
import textwrap
from pathlib import Path

import pytest

import dpaudit
from tests import warm

SCRIPTS = Path(__file__).with_name("scripts")
IMPORTS = """\
import sys
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
"""


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """``fit_script`` on a file of scripts/, or on source text, forked from a server that has imported torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(dpaudit.__file__).parent.parent), prepend=os.pathsep)

    def fit(script, *args, **options):
        path = SCRIPTS / script if script.endswith(".py") else tmp_path / "train.py"
        if not script.endswith(".py"):
            path.write_text(IMPORTS + textwrap.dedent(script))
        with warm.jobs():
            return dpaudit.fit_script(path, args, **options)

    return fit
