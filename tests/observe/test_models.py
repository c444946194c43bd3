"""The observers of model calls, state loads and training passes, and an optimizer's hyperparameters."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from dpaudit.observe.loaders import LoaderListener, observing_loaders
from dpaudit.observe.model_calls import observing_model_calls
from dpaudit.observe.optimizers import hyperparameters
from dpaudit.observe.state_loads import observing_state_loads
from dpaudit.observe.training_passes import BackwardSources, ForwardSources


def test_only_the_outermost_model_is_reported_also_after_an_error():
    inner = nn.Sequential(nn.Linear(2, 2))
    outer, events = nn.Sequential(inner), []

    def enter(module, args, kwargs):
        events.append(module)
        return module is not outer

    with observing_model_calls(enter, lambda module, output, returned: events.append(returned)):
        with pytest.raises(RuntimeError):
            outer(torch.ones(3))
        inner(torch.ones(2))
    assert events == [outer, inner, False, inner, True]


def test_a_load_is_reported_once_with_its_keys_or_its_error():
    model, loads = nn.Linear(2, 2), []
    with observing_state_loads(loads.append), observing_state_loads(loads.append):
        model.load_state_dict({}, strict=False)
        with pytest.raises(RuntimeError) as raised:
            model.load_state_dict(state_dict={"other": 1})
    lenient, strict = loads
    assert (lenient.keys.missing_keys, lenient.error) == (["weight", "bias"], None)
    assert (strict.state_dict, strict.error) == ({"other": 1}, raised.value)


def test_hyperparameters_are_floats_by_group():
    groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": torch.tensor(0.5)}]
    values = hyperparameters(torch.optim.Adam(groups, lr=0.1, betas=(0.8, 0.9)))
    assert values == {
        (group, name): value
        for group, lr in enumerate([0.1, 0.5])
        for name, value in {"lr": lr, "betas[0]": 0.8, "betas[1]": 0.9, "weight_decay": 0}.items()
    }


class Sources(LoaderListener):
    def __init__(self):
        self.forward, self.backward, self.lines = ForwardSources(), BackwardSources(), {}

    def began(self, loader_pass):
        self.lines[loader_pass] = loader_pass.dataset[0]

    def next_batch(self, loader_pass, load):
        batch = load()
        self.forward.delivered(loader_pass, self.lines)
        self.backward.delivered(loader_pass)
        return batch


@pytest.mark.parametrize(
    ("lines", "has_grad", "in_forward", "in_backward"), [("aa", True, 2, 2), ("ab", True, 1, 2), ("aa", False, 0, 0)]
)
def test_the_passes_that_feed_a_step(lines, has_grad, in_forward, in_backward):
    with observing_loaders(sources := Sources()), torch.set_grad_enabled(has_grad):
        iterators = [iter(DataLoader(line * 4)) for line in lines]
        for iterator in iterators:
            next(iterator)
        assert len(sources.forward.feeding()) == in_forward
        assert len(sources.backward.backward()) == in_backward
        assert [loader_pass.trained for loader_pass in sources.lines] == [has_grad] * 2
