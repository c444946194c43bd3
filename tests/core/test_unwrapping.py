"""The module inside any nesting of torch's wrappers."""

from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from dpaudit.core.unwrapping import unwrap


@given(st.lists(st.sampled_from([nn.DataParallel, checkpoint_wrapper]), max_size=4))
def test_all_wrappers_come_off_and_a_runnable_model_keeps_its_checkpointing(wrappers):
    model = runnable = inner = nn.Linear(2, 2)
    for wrapper in wrappers:
        model = wrapper(model)
        runnable = model if wrapper is checkpoint_wrapper else runnable
    assert unwrap(model) is inner
    assert unwrap(model, runnable=True) is runnable


def test_a_child_that_is_merely_called_module_stays_inside():
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    assert unwrap(model) is model
    assert unwrap(len) is len
