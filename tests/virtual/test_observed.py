"""Virtual GPUs give the same devices, dtypes, values and errors while dpaudit's observers watch."""

import importlib
import inspect
import pkgutil
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import dpaudit
from dpaudit import observe
from dpaudit.compare.events import hooks
from dpaudit.compare.events.callbacks import Callbacks
from dpaudit.core.patches import unpatched
from dpaudit.core.torch_private.operators import FUNCTION_OWNERS
from dpaudit.observe.loaders import LoaderListener
from dpaudit.observe.losses import observing_losses
from dpaudit.virtual.operators import FACTS
from tests.virtual import test_placement, test_refusals
from tests.virtual.helpers import without_gpu

pytestmark = [without_gpu, pytest.mark.filterwarnings("ignore")]

# The functions that an observer replaces, by their names in the recorded table. x is on a GPU, and y may not be.
CALLS = {
    "cross_entropy_loss": lambda x, y: F.cross_entropy(x, torch.arange(4, device=x.device), y[0]),
    "nll_loss_nd": lambda x, y: F.nll_loss(x, torch.arange(4, device=x.device), y[0]),
    "binary_cross_entropy_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(x, x, pos_weight=y[0]),
    "batch_norm": lambda x, y: F.batch_norm(x, None, None, y[0], training=True),
    "scaled_dot_product_attention": lambda x, y: F.scaled_dot_product_attention(x, x, y, dropout_p=0.5),
    **{
        name: lambda x, y, name=name: getattr(F, name)(x, y)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "binary_cross_entropy")
    },
}
LISTENERS = {"observing_draws": lambda name, draw: draw(), "observing_loaders": LoaderListener()}


def ignore(*args, **kwargs):
    pass


def fail(callbacks, error):
    raise error


@contextmanager
def shared_observers():
    """Whatever dpaudit.observe has, so that a new observer is tested too."""
    with ExitStack() as stack:
        for module in pkgutil.iter_modules(observe.__path__, "dpaudit.observe."):
            for name, observing in vars(importlib.import_module(module.name)).items():
                if name.startswith("observing_") and observing.__module__ == module.name:
                    parameters = inspect.signature(observing).parameters.values()
                    needed = [parameter for parameter in parameters if parameter.default is parameter.empty]
                    stack.enter_context(observing(*[LISTENERS.get(name, ignore)] * len(needed)))
        yield


def hooks_of_compare():
    methods = dict.fromkeys(Callbacks.__abstractmethods__, ignore)
    methods |= {"step": 1, "on_error": fail, "on_batch_norm": lambda *_: []}
    callbacks = type("Idle", (Callbacks,), methods)()
    callbacks.start()
    return hooks.watching(callbacks)


OBSERVERS = {"shared": shared_observers, "compare": hooks_of_compare}


def outcomes_of_calls():
    outcomes = {}
    for name, call in CALLS.items():
        for dtype in (torch.float16, torch.bfloat16):
            for autocast in (nullcontext(), torch.autocast("cuda", dtype)):
                for device in ("cuda:0", "cuda:1", "cpu"):
                    torch.manual_seed(0)
                    x, y = torch.rand(4, 4).to("cuda", dtype), torch.rand(4, 4).to(device)
                    try:
                        with autocast:
                            result = call(x, y)
                        outcome = result.device, result.dtype, result.tolist()
                    except RuntimeError as error:
                        outcome = str(error)
                    outcomes[name, dtype, type(autocast), device] = outcome
    return outcomes


def outcomes_of_tables():
    return {
        **{code: test_placement.outcome_of(code) for code, _ in test_placement.TABLE},
        **{code: test_refusals.outcome_of(code) for code in test_refusals.TABLE},
    }


@pytest.mark.parametrize("outcomes", [outcomes_of_calls, outcomes_of_tables])
def test_observers_change_no_outcome(outcomes):
    with dpaudit.watch(gpus=3, on_finding="record"):
        expected = outcomes()
        for name, observers in OBSERVERS.items():
            with observers():
                assert {key: got for key, got in outcomes().items() if got != expected[key]} == {}, name


@pytest.mark.parametrize("observers", OBSERVERS.values(), ids=OBSERVERS)
def test_each_function_of_the_recorded_table_that_is_observed_has_a_call(watcher, observers):
    with observers():
        functions = [
            function for owner in FUNCTION_OWNERS.values() for function in getattr(owner, "__dict__", {}).values()
        ]
    replaced = [unpatched(function) for function in functions if unpatched(function) is not function]
    assert {"batch_norm"} <= {function.__name__ for function in replaced if function in FACTS} <= CALLS.keys()


def test_an_observed_loss_is_computed_in_float32_and_told_once(watcher):
    criterion, calls = nn.CrossEntropyLoss(torch.ones(3).cuda()), []
    with observing_losses(calls.append), torch.autocast("cuda", torch.bfloat16):
        loss = criterion(nn.Linear(2, 3).cuda()(torch.ones(1, 2).cuda()), torch.tensor([0]).cuda())
    assert (loss.dtype, len(calls)) == (torch.float32, 1)
