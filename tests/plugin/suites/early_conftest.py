"""Becomes the suites' conftest.py."""

import pytest
import torch
from models import Classifier
from torch import nn

GPUS = torch.cuda.device_count()


@pytest.fixture
def gpus_at_import():
    return GPUS


@pytest.fixture(scope="session")
def sound():
    return nn.DataParallel(Classifier(batch_first=True)).cuda()


@pytest.fixture(scope="module")
def faulty():
    return nn.DataParallel(Classifier()).cuda()
