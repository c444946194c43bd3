import torch

from tests.distributed.jobs import DDP, net, run


class Net(torch.nn.Linear):
    pass


def builds_models_of_one_class(rank):
    first = DDP(torch.compile(Net(6, 3), backend="eager"))
    critic = DDP(Net(6, 3))
    encoder = net()
    for model in (first, critic, DDP(encoder)):
        model(torch.randn(2, 6))


def test_the_models_of_ranks_are_named_by_their_class_or_else_their_variable():
    assert {call.model for call in run(builds_models_of_one_class).report.calls} == {"Net", "critic", "encoder"}
