"""An audit leaves the model, its inputs, torch and the random state as they were."""

import gc
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import dpaudit
from tests.dp.models import VARIANTS, Classifier, Net, build_case


def frozen(value, depth=0):
    if isinstance(value, torch.Tensor):
        return (
            id(value),
            value.data_ptr(),
            value.tolist(),
            value.requires_grad,
            value.grad is None,
            dict(vars(value.untyped_storage())),
        )
    if isinstance(value, dict):
        return [(key, frozen(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [frozen(item, depth + 1) for item in value]
    return id(value), frozen(vars(value), depth + 1) if hasattr(value, "__dict__") and depth < 12 else repr(value)


def surroundings():
    generators = random.getstate(), np.random.get_state()[1:3].__repr__(), torch.get_rng_state().tolist()
    return generators, torch.is_grad_enabled(), torch.cuda.is_available, nn.parallel.parallel_apply


@pytest.mark.parametrize("name, variant", VARIANTS)
def test_nothing_changes(name, variant):
    given = build_case(name, variant)
    before = frozen(given), surroundings()
    dpaudit.audit(**given)
    assert (frozen(given), surroundings()) == before


def test_a_forward_that_changes_everything_and_then_fails():
    def forward(self, x):
        x.zero_()
        self.head.weight.data.add_(random.random() + np.random.rand())
        self.head.bias.data = torch.ones(2)
        self.table[0] = self.array[0] = torch.rand((), generator=self.generator)
        self.table.unsqueeze_(0)
        self.history.append(1)
        self.head.requires_grad_(False).eval()
        del self.spare
        raise KeyError("late")

    state = dict(table=torch.ones(3), array=np.ones(3), generator=torch.Generator(), history=[], spare=1)
    model, x = Net(forward, head=nn.Linear(2, 2), **state), torch.randn(4, 2)
    before = frozen((model, x)), surroundings(), model.generator.get_state().tolist()
    with pytest.raises(ValueError, match="KeyError"):
        dpaudit.audit(model, x)
    assert (frozen((model, x)), surroundings(), model.generator.get_state().tolist()) == before


def test_gradients_hooks_and_graphs_of_the_user_are_left_alone():
    outside = torch.ones(2, requires_grad=True)
    model = Net(lambda self, x: self.head(x) * outside.to(x.device), head=nn.Linear(2, 2))
    fired, leaf = [], torch.randn(4, 2, requires_grad=True)
    model.head.weight.register_hook(fired.append)
    model.head.bias.grad = torch.ones(2)
    pending = model(x := leaf.exp()).sum()
    assert dpaudit.audit(model, x).ok
    assert not fired and outside.grad is None and leaf.grad is None and model.head.bias.grad.tolist() == [1, 1]
    pending.backward()
    assert len(fired) == 1


def test_the_report_keeps_nothing_alive():
    model, x = Classifier(), torch.randn(6, 10, 2)
    references = weakref.ref(model), weakref.ref(x)
    report = dpaudit.audit(model, x, layers=True)
    del model, x
    gc.collect()
    assert report.findings and [reference() for reference in references] == [None, None]


def test_audits_in_several_threads_leave_the_process_as_it_was():
    before = surroundings()[1:], list(warnings.filters), gc.isenabled()
    cases = [(Classifier(batch_first=bool(at % 2)), torch.randn(6, 6, 2)) for at in range(8)]
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda case: dpaudit.audit(*case).ok, cases))
    assert verdicts == [False, True] * 4
    assert (surroundings()[1:], list(warnings.filters), gc.isenabled()) == before
