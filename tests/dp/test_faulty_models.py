"""Faulty models beyond the recorded cases. Each gives the rules that must be found, in order; ``|`` allows either."""

import collections
import dataclasses
import functools
import inspect
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import dpaudit
from tests.dp.models import Net, loud

CASES = {}


def case(*rules, replicas=2, **options):
    def register(build):
        CASES[build.__name__] = build, list(rules), dict(options, replicas=replicas)
        return build

    return register


@case("cross-sample-op")
def mixup_with_a_random_partner():
    def forward(self, x):
        partner = x[torch.randperm(len(x), device=x.device)]  # culprit
        return self.head(0.7 * x + 0.3 * partner)

    return Net(forward, head=nn.Linear(5, 3)), (torch.randn(8, 5),)


@case("cross-sample-op", replicas=3)
def experts_with_a_capacity():
    def forward(self, x):
        choice = F.one_hot(self.router(x).argmax(1), 2)
        queue = choice.cumsum(0)  # culprit
        return self.expert(x) * ((queue <= 2) * choice).sum(1, keepdim=True)

    return Net(forward, router=nn.Linear(5, 2), expert=nn.Linear(5, 5)), (torch.randn(12, 5),)


@case("fixed-batch-size")
def batch_size_stored_for_the_initial_state():
    def forward(self, x):
        state = x.new_zeros(1, self.batch_size, 4)
        return self.rnn(x, state)[0]  # culprit

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True), batch_size=6), (torch.randn(6, 5, 3),)


@case("foreign-tensor")
def initial_state_made_on_the_host():
    def forward(self, x):
        state = torch.zeros(1, len(x), 4)
        return self.rnn(x, state)[0]  # culprit

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True)), (torch.randn(6, 5, 3),)


@case("foreign-tensor")
def layers_in_a_plain_list():
    def forward(self, x):
        return self.layers[0](self.first(x))  # culprit

    return Net(forward, first=nn.Linear(5, 5), layers=[nn.Linear(5, 2)]), (torch.randn(6, 5),)


@case("shared-state")
def hook_stores_features_in_a_closure():
    model, features = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), {}

    def keep(module, inputs, output):
        features["hidden"] = output.detach()  # culprit

    model[0].register_forward_hook(keep)
    return model, (torch.randn(6, 5),)


@case("unsplit-input")
def lengths_as_a_numpy_array():
    def forward(self, x, lengths):
        return torch.stack([self.head(row[:length]).mean(0) for row, length in zip(x, lengths, strict=False)])

    return Net(forward, head=nn.Linear(3, 2)), (torch.randn(4, 6, 3), np.array([6, 2, 4, 3]))


@case("non-batch-split", "per-replica-norm", replicas=3)
def time_major_with_batch_norm_behind_it():
    def forward(self, x):
        last = self.rnn(x)[0][-1]  # culprit
        return self.norm(last)

    return Net(forward, rnn=nn.LSTM(2, 4), norm=nn.BatchNorm1d(4)), (torch.randn(6, 9, 2),)


@case("gradient-mismatch", replicas=4)
def hook_normalises_the_gradient_over_the_batch():
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda grad: grad / grad.norm())  # culprit
        return self.second(hidden)

    return Net(forward, first=nn.Linear(5, 4), second=nn.Linear(4, 2)), (torch.randn(8, 5),)


@case("lost-state")
def recurrent_state_kept_between_calls():
    def forward(self, x):
        steps, state = self.rnn(x, self.state)
        self.state = state.detach()  # culprit
        return steps

    return Net(forward, rnn=nn.GRU(3, 4, batch_first=True), state=None), (torch.randn(6, 5, 3),)


@case("cross-sample-op")
def very_small_output():
    return Net(lambda self, x: 1e-12 * self.layer(x).softmax(0), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("cross-sample-op", "per-replica-norm")
def mixing_behind_batch_norm():
    return Net(lambda self, x: self.n(self.layer(x)).softmax(0), layer=nn.Linear(5, 3), n=nn.BatchNorm1d(3)), (
        torch.randn(6, 5),
    )


@case("cross-sample-op")
def contrastive_loss():
    return Net(
        lambda self, a, b: F.cross_entropy(self.layer(a) @ self.layer(b).T, torch.arange(len(a), device=a.device)),
        layer=nn.Linear(5, 3),
    ), (torch.randn(6, 5), torch.randn(6, 5))


@case("cross-sample-op")
def neighbour_by_roll():
    return Net(lambda self, x: self.layer(x) - self.layer(x.roll(1, 0)), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("cross-sample-op")
def maximum_as_a_python_number():
    return Net(lambda self, x: self.layer(x / x.max().item()), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("cross-sample-op")
def example_of_zeros():
    return Net(lambda self, x: self.layer(x) - self.layer(x).mean(0), layer=nn.Linear(5, 3)), (torch.zeros(6, 5),)


@case("cross-sample-op")
def example_of_equal_tokens():
    return Net(
        lambda self, x: self.layer(x).mean(1).softmax(0) * self.layer(x).mean(1) - self.layer(x).mean((0, 1)),
        layer=nn.Embedding(9, 3),
    ), (torch.ones(6, 5, dtype=torch.long),)


@case("cross-sample-op")
def mixing_below_bfloat16_tolerance():
    return Net(lambda self, x: (lambda h: h + 0.02 * h.mean(0))(self.layer(x)), layer=nn.Linear(5, 3).bfloat16()), (
        torch.randn(6, 5).bfloat16(),
    )


@case("cross-sample-op")
def mixing_behind_layer_scale():
    return Net(
        lambda self, x: x + self.g * self.layer(x).softmax(0),
        layer=nn.Linear(5, 5),
        g=nn.Parameter(torch.full((5,), 1e-6)),
    ), (torch.randn(6, 5),)


@case("cross-sample-op")
def mixing_behind_a_zero_layer():
    z = nn.Linear(5, 5)
    nn.init.zeros_(z.weight)
    nn.init.zeros_(z.bias)
    return Net(lambda self, x: x + self.z(x.softmax(0)), z=z), (torch.randn(6, 5),)


@case("cross-sample-op")
def view_in_place_of_transpose():
    return Net(lambda self, x: self.rnn(x.view(x.size(1), len(x), -1))[0][-1], rnn=nn.GRU(5, 3)), (
        torch.randn(6, 4, 5),
    )


@case("cross-sample-op")
def mixing_behind_numpy_noise():
    return Net(
        lambda self, x: self.layer(x + torch.from_numpy(np.random.randn(*x.shape)).to(x)).softmax(0),
        layer=nn.Linear(5, 5),
    ), (torch.randn(6, 5),)


@case("cross-sample-op")
def branch_on_any_sample():
    return Net(lambda self, x: self.layer(x) * 2 if (x > 5).any() else self.layer(x), layer=nn.Linear(5, 3)), (
        torch.cat([torch.randn(5, 5), torch.full((1, 5), 9.0)]),
    )


@case("fixed-batch-size")
def literal_batch_size():
    return Net(lambda self, x: self.layer(x.view(8, -1)), layer=nn.Linear(6, 3)), (torch.randn(8, 2, 3),)


@case("fixed-batch-size")
def literal_batch_size_that_does_not_raise():
    return Net(lambda self, x: self.layer(x.view(4, -1, 3)).mean(1), layer=nn.Linear(3, 3)), (torch.randn(4, 2, 3),)


@case("fixed-batch-size")
def divided_by_the_batch_size():
    return Net(lambda self, x: self.layer(x) / len(x), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("fixed-batch-size")
def parameter_for_each_row():
    return Net(
        lambda self, x: self.layer(x) + self.p[: len(x)], layer=nn.Linear(5, 3), p=nn.Parameter(torch.randn(6, 3))
    ), (torch.randn(6, 5),)


@case("fixed-batch-size", "scalar-gather")
def literal_batch_size_before_a_loss():
    return Net(lambda self, x: self.layer(x.view(8, -1)).mean(), layer=nn.Linear(6, 3)), (torch.randn(8, 2, 3),)


@case("fixed-batch-size", replicas=4)
def literal_batch_size_on_chunks_of_one():
    return Net(lambda self, x: self.layer(x.view(4, 6)), layer=nn.Linear(6, 3)), (torch.randn(4, 2, 3),)


@case("fixed-batch-size")
def asserts_the_batch_size():
    def forward(self, x):
        assert len(x) == 6
        return x

    return Net(forward), (torch.randn(6, 5),)


@case("fixed-batch-size")
def targets_name_their_image():
    return Net(lambda self, x, t: self.layer(x)[t[:, 0], t[:, 1]], layer=nn.Linear(5, 3)), (
        torch.randn(4, 5),
        torch.tensor([[0, 1], [0, 2], [1, 0], [2, 2], [3, 1], [3, 0]]),
    )


@case("squeezed-batch", replicas=3)
def squeeze_that_breaks_the_gather():
    return Net(lambda self, x: self.layer(x).squeeze(), layer=nn.Linear(5, 1)), (torch.randn(5, 5),)


@case("squeezed-batch")
def squeeze_on_a_batch_of_two():
    return Net(lambda self, x: self.layer(x.squeeze()).softmax(1), layer=nn.Linear(5, 3)), (torch.randn(2, 1, 5),)


@case("non-batch-split", "scalar-gather")
def time_major_with_a_loss():
    return Net(lambda self, x, y: F.cross_entropy(self.rnn(x)[0][-1], y), rnn=nn.GRU(5, 3)), (
        torch.randn(6, 4, 5),
        torch.randint(3, (4,)),
    )


@case("non-batch-split", "biased-mean")
def time_major_with_a_padded_loss():
    y = torch.randint(3, (6, 4))
    y[3:, 0] = -100
    return Net(lambda self, x, y: F.cross_entropy(self.rnn(x)[0].flatten(0, 1), y.flatten()), rnn=nn.GRU(5, 3)), (
        torch.randn(6, 4, 5),
        y,
    )


@case("non-batch-split", "cross-sample-op")
def time_major_with_mixing():
    return Net(lambda self, x: self.rnn(x)[0][-1].softmax(0), rnn=nn.GRU(5, 3)), (torch.randn(6, 4, 5),)


@case("non-batch-split", "unexpected-concat")
def time_major_with_flattened_rows():
    return Net(lambda self, x: self.rnn(x)[0].flatten(0, 1), rnn=nn.GRU(5, 3)), (torch.randn(6, 4, 5),)


@case("non-batch-split", dim=1)
def labels_without_axis_one():
    return Net(lambda self, x, y: self.rnn(x)[0] * y[:, None], rnn=nn.GRU(5, 3)), (torch.randn(6, 4, 5), torch.randn(4))


@case("non-batch-split", replicas=3)
def time_major_cube():
    return Net(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(6, 6)), (torch.randn(6, 6, 6),)


@case("non-batch-split")
def time_major_pooling():
    return Net(lambda self, x: self.layer(x).mean(0), layer=nn.Linear(5, 3)), (torch.randn(6, 4, 5),)


@case("non-batch-split", replicas=3)
def flat_labels_on_uneven_chunks():
    return Net(
        lambda self, x, y: F.cross_entropy(self.layer(x).flatten(0, 1), y, reduction="none"), layer=nn.Linear(5, 5)
    ), (torch.randn(5, 3, 5), torch.randint(5, (15,)))


@case("non-batch-split", "shared-input-split")
def time_major_with_a_mask():
    return Net(lambda self, x, m: self.l(x, m), l=nn.TransformerEncoderLayer(4, 2, 8)), (
        torch.randn(6, 4, 4),
        torch.ones(6, 6).triu(1).bool(),
    )


@case("shared-input-split")
def scalar_argument():
    return Net(lambda self, x, t: self.layer(x) * t, layer=nn.Linear(5, 3)), (torch.randn(6, 5), torch.tensor(2.0))


@case("shared-input-split")
def class_weights():
    return Net(lambda self, x, y, w: F.cross_entropy(self.layer(x), y, w, reduction="none"), layer=nn.Linear(5, 4)), (
        torch.randn(6, 5),
        torch.randint(4, (6,)),
        torch.rand(4),
    )


@case("shared-input-split", "cross-sample-op")
def shared_input_with_mixing():
    return Net(lambda self, x, w: (self.layer(x) * w).softmax(0), layer=nn.Linear(5, 4)), (
        torch.randn(6, 5),
        torch.rand(4),
    )


@case("shared-input-split")
def sparse_argument():
    return Net(lambda self, x, adj: torch.sparse.mm(adj, self.layer(x).T).T, layer=nn.Linear(5, 3)), (
        torch.randn(6, 5),
        torch.eye(3).to_sparse(),
    )


@case("shared-input-split|non-batch-split|cross-sample-op")
def nodes_and_edges():
    return Net(lambda self, x, e: x.index_add(0, e[1], self.layer(x)[e[0]]), layer=nn.Linear(5, 5)), (
        torch.randn(6, 5),
        torch.randint(6, (2, 9)),
    )


@case("shared-input-split|non-batch-split|cross-sample-op")
def adjacency_matrix():
    return Net(lambda self, x, a: a @ self.layer(x), layer=nn.Linear(5, 5)), (torch.randn(6, 5), torch.randn(6, 6))


@case("non-batch-split|cross-sample-op|fixed-batch-size|shared-input-split")
def embedding_bag_offsets():
    return nn.EmbeddingBag(9, 3), (torch.randint(9, (10,)), torch.tensor([0, 2, 3, 7]))


@case("dropped-samples")
def argument_of_one_row():
    return Net(lambda self, x, b: self.layer(x) + b, layer=nn.Linear(5, 3)), (torch.randn(6, 5), torch.randn(1, 3))


@case("unsplit-input")
def lengths_as_a_list():
    return Net(lambda self, x, n: self.rnn(pack_padded_sequence(x, n, True, False))[1][0], rnn=nn.GRU(5, 3)), (
        torch.randn(4, 6, 5),
        [6, 3, 4, 2],
    )


@case("unsplit-input")
def only_strings():
    return Net(
        lambda self, t: self.e(torch.tensor([len(w) for w in t], device=self.e.weight.device)), e=nn.Embedding(9, 3)
    ), (["a", "bb", "ccc", "d"],)


@case("unsplit-input", "scalar-gather")
def object_argument_with_a_loss():
    return Net(lambda self, b: self.layer(b.x).mean(), layer=nn.Linear(5, 3)), (
        types.SimpleNamespace(x=torch.randn(6, 5)),
    )


@case("unsplit-input")
def only_a_numpy_array():
    return Net(
        lambda self, x: self.layer(torch.as_tensor(x, device=self.layer.weight.device)), layer=nn.Linear(5, 3)
    ), (torch.randn(6, 5).numpy(),)


@case("foreign-tensor")
def lengths_moved_to_the_gpu():
    return Net(lambda self, x, n: self.rnn(pack_padded_sequence(x, n, True, False))[1][0], rnn=nn.GRU(5, 3)), (
        torch.randn(4, 6, 5),
        torch.tensor([6, 3, 4, 2]),
    )


@case("foreign-tensor")
def hard_coded_device():
    return Net(lambda self, x: self.layer(x) + torch.ones(3).to("cuda:0"), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("foreign-tensor")
def bound_method():
    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(5, 3)
            self.f = self.impl

        def impl(self, x):
            return self.layer(x)

        def forward(self, x):
            return self.f(x)

    return M(), (torch.randn(6, 5),)


@case("foreign-tensor|shared-state")
def function_cache_without_the_device():
    @functools.lru_cache
    def tab(n):
        return torch.arange(n).cuda()

    return Net(lambda self, x: self.layer(x + tab(5)), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("foreign-tensor")
def distribution_as_an_attribute():
    return Net(
        lambda self, x: self.p.log_prob(self.layer(x)),
        layer=nn.Linear(5, 3),
        p=torch.distributions.Normal(torch.zeros(3), torch.ones(3)),
    ), (torch.randn(6, 5),)


@case("foreign-tensor")
def legacy_constructor_on_the_host():
    return Net(lambda self, x: self.layer(x + torch.FloatTensor(len(x), 5).fill_(1)), layer=nn.Linear(5, 3)), (
        torch.randn(6, 5),
    )


@case("foreign-tensor")
def weight_kept_in_a_list():
    a = nn.Linear(5, 3)
    return Net(lambda self, x: F.linear(x, self.ws[0]), layer=a, ws=[a.weight]), (torch.randn(6, 5),)


@case("replica-parameters", "foreign-tensor")
def foreign_tensor_behind_parameters():
    return Net(
        lambda self, x: self.layer(x.to(next(self.parameters()).device)) + self.t,
        layer=nn.Linear(5, 3),
        t=torch.randn(3),
    ), (torch.randn(6, 5),)


@case("replica-parameters")
def penalty_over_parameters():
    return Net(
        lambda self, x: self.layer(x) + sum(p.square().sum() for p in self.parameters()), layer=nn.Linear(5, 3)
    ), (torch.randn(6, 5),)


@case("lost-state", "lost-state")
def queue_of_keys():
    def forward(self, x):
        k = self.layer(x)
        p = int(self.ptr)
        self.q[p : p + len(x)] = k.detach()
        self.ptr += len(x)
        return k

    return Net(forward, buffers=["q", "ptr"], layer=nn.Linear(5, 3), q=torch.randn(12, 3), ptr=torch.tensor(0)), (
        torch.randn(6, 5),
    )


@case("lost-state")
def running_mean_through_data():
    def forward(self, x):
        self.m.data = 0.9 * self.m + 0.1 * x.mean(0)
        return self.layer(x)

    return Net(forward, buffers=["m"], layer=nn.Linear(5, 3), m=torch.randn(5)), (torch.randn(6, 5),)


@case("lost-state")
def teacher_updated_through_data():
    def forward(self, x):
        self.t.weight.data = 0.9 * self.t.weight.data + 0.1 * self.layer.weight.data
        return self.layer(x)

    return Net(forward, layer=nn.Linear(5, 3), t=nn.Linear(5, 3).requires_grad_(False)), (torch.randn(6, 5),)


@case("lost-state")
def layer_made_in_forward():
    def forward(self, x):
        if self.layer is None:
            self.layer = nn.Linear(5, 3).to(x.device)
        return self.layer(x)

    return Net(forward, layer=None), (torch.randn(6, 5),)


@case("shared-state")
def counter_in_a_dict():
    def forward(self, x):
        self.st["n"] += 1
        return x

    return Net(forward, st={"n": 0}), (torch.randn(6, 5),)


@case("shared-state")
def hook_bound_to_the_original():
    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(5, 3)
            self.feat = None
            self.layer.register_forward_hook(self.h)

        def h(self, m, i, o):
            self.feat = o

        def forward(self, x):
            self.layer(x)
            return self.feat * 2

    return M(), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_dataclass():
    D = dataclasses.make_dataclass("D", ["y"])
    return Net(lambda self, x: D(self.layer(x)), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_distribution():
    return Net(lambda self, x: torch.distributions.Normal(self.layer(x), 1), layer=nn.Linear(5, 3)), (
        torch.randn(6, 5),
    )


@case("ungatherable-output")
def returns_a_numpy_array():
    return Net(lambda self, x: self.layer(x).detach().cpu().numpy(), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_size():
    return Net(lambda self, x: (self.layer(x), x.shape), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_string():
    return Net(lambda self, x: (self.layer(x), "hi"), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_defaultdict():
    def forward(self, x):
        d = collections.defaultdict(list)
        d["y"] = self.layer(x)
        return d

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("ungatherable-output")
def returns_a_packed_sequence():
    return Net(lambda self, x, n: self.rnn(pack_padded_sequence(x, n.cpu(), True, False))[0], rnn=nn.GRU(5, 3)), (
        torch.randn(4, 6, 5),
        torch.tensor([6, 3, 4, 2]),
    )


@case("ragged-gather")
def keys_depend_on_the_data():
    return Net(lambda self, x: {"y": x, **({"z": x} if (x > 5).any() else {})}), (
        torch.cat([torch.randn(5, 5), torch.full((1, 5), 9.0)]),
    )


@case("ragged-gather")
def length_depends_on_the_data():
    return Net(lambda self, x, n: [x * i for i in range(int(n.max()))]), (torch.randn(4, 5), torch.tensor([1, 2, 4, 3]))


@case("unexpected-concat")
def returns_recurrent_state():
    return Net(lambda self, x: self.rnn(x), rnn=nn.LSTM(5, 3, batch_first=True)), (torch.randn(4, 6, 5),)


@case("unexpected-concat", replicas=3)
def returns_recurrent_state_of_uneven_chunks():
    return Net(lambda self, x: self.rnn(x), rnn=nn.LSTM(5, 3, batch_first=True)), (torch.randn(5, 6, 5),)


@case("unexpected-concat", dim=1)
def classifier_split_on_axis_one():
    return Net(lambda self, x: self.rnn(x)[0][-1], rnn=nn.LSTM(5, 3)), (torch.randn(4, 6, 5),)


@case("unexpected-concat")
def returns_a_batch_mean():
    return Net(lambda self, x: (self.layer(x), self.layer(x).mean(0)), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("unexpected-concat|cross-sample-op")
def sorted_and_not_restored():
    return Net(lambda self, x, n: self.layer(x[n.argsort()]), layer=nn.Linear(5, 3)), (
        torch.randn(4, 5),
        torch.tensor([4, 1, 3, 2]),
    )


@case("unexpected-concat")
def two_views_concatenated():
    return Net(lambda self, a, b: self.layer(torch.cat([a, b])), layer=nn.Linear(5, 3)), (
        torch.randn(4, 5),
        torch.randn(4, 5),
    )


@case("biased-mean")
def hand_written_token_mean():
    return Net(lambda self, x, m: (self.layer(x)[..., 0] ** 2 * m / m.sum()).sum(), layer=nn.Linear(5, 3)), (
        torch.randn(4, 3, 5),
        torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0.0]]),
    )


@case("biased-mean|scalar-gather")
def dice_loss():
    return Net(
        lambda self, x, y: (lambda p: (p * y).sum() / (p.sum() + y.sum()))(self.layer(x).sigmoid()),
        layer=nn.Linear(5, 3),
    ), (torch.randn(4, 5), torch.rand(4, 3))


@case("scalar-gather", dim=1)
def scalar_on_axis_one():
    return Net(lambda self, x: self.rnn(x)[0].mean(), rnn=nn.LSTM(5, 3)), (torch.randn(4, 6, 5),)


@case("output-mismatch|replica-parameters")
def checks_the_parameter_type():
    return Net(
        lambda self, x: self.layer(x) * (2 if isinstance(self.layer.weight, nn.Parameter) else 1), layer=nn.Linear(5, 3)
    ), (torch.randn(4, 5),)


@case("gradient-mismatch")
def gradient_scaled_by_frequency():
    return nn.Embedding(3, 4, scale_grad_by_freq=True), (torch.randint(3, (6, 4)),)


@case("gradient-mismatch")
def mixing_in_backward_only():
    return Net(
        lambda self, x: (lambda h: h + (h.mean(0) - h.mean(0).detach()))(self.layer(x).tanh()), layer=nn.Linear(5, 3)
    ), (torch.randn(6, 5),)


@case("index-out-of-range")
def index_out_of_range():
    return nn.Embedding(1, 4), (torch.tensor([1, 2, 3]),)


@case("lost-state")
def attention_kept_for_plotting():
    def forward(self, x):
        self.attention = self.layer(x).softmax(1)  # culprit
        return self.attention * x

    return Net(forward, layer=nn.Linear(5, 5)), (torch.randn(6, 5),)


@case("replica-parameters")
def device_of_the_first_parameter_with_a_fallback():
    def forward(self, x):
        device = next(self.parameters(), torch.empty(0)).device  # culprit
        return self.layer(x) + torch.ones(3, device=device)

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("non-batch-split")
def time_major_batch_of_one():
    return Net(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(5, 3)), (torch.randn(6, 1, 5),)


@case("squeezed-batch")
def squeeze_of_a_single_match():
    def forward(self, x, keep):
        rows = keep.nonzero().squeeze()  # culprit
        return x[rows].softmax(1)

    return Net(forward), (torch.randn(6, 5), torch.tensor([1, 1, 0, 0, 1, 0]))


@case("fixed-batch-size")
def returns_row_numbers():
    return Net(lambda self, x: (x > 0).nonzero()), (torch.randn(6, 5),)


@case("ragged-gather")
def trimmed_and_normalised_over_time():
    return Net(lambda self, x, n: x[:, : n.max()].softmax(1)), (torch.randn(4, 6), torch.tensor([6, 3, 2, 4]))


@case("per-replica-norm")
def low_level_batch_norm():
    return Net(lambda self, x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)), (
        torch.randn(6, 5),
    )


@case("unsplit-input")
def object_with_private_slots():
    class Sample:
        __slots__ = ("_features",)

    sample = Sample()
    sample._features = torch.randn(6, 5)
    return Net(lambda self, sample: self.layer(sample._features), layer=nn.Linear(5, 3)), (sample,)


@case("shared-state")
def backward_hook_keeps_the_gradient():
    model = Net(lambda self, x: self.head(self.layer(x)), layer=nn.Linear(5, 3), head=nn.Linear(3, 2), kept=[])
    model.head.register_full_backward_hook(lambda module, _, grads: model.kept.append(grads[0]))
    return model, (torch.randn(6, 5),)


@case("cross-sample-op", "lost-state")
def hand_written_batch_norm():
    def forward(self, x):
        mean = x.mean(0)  # culprit
        self.running.lerp_(mean.detach(), 0.1)
        return self.layer(x - mean)

    return Net(forward, buffers=["running"], running=torch.zeros(5), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case("cross-sample-op")
def nothing_but_a_softmax_over_the_batch():
    return nn.Softmax(0), (torch.randn(6, 6, 6),)


@case("cross-sample-op")
def tokens_centred_over_the_batch():
    return Net(lambda self, x: self.layer(x - x.mean(0)), layer=nn.Linear(5, 3)), (torch.randn(6, 4, 5),)


@case("fixed-batch-size", replicas=4)
def halves_of_a_chunk_of_one():
    def forward(self, x):
        first, second = x.chunk(2)
        return torch.cat([self.layer(first), -self.layer(second)])

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(4, 5),)


@case("cross-sample-op")
def mixed_rows_written_to_an_uninitialized_buffer():
    def forward(self, x):
        result = torch.empty_like(x)
        result[:] = x.softmax(0)  # culprit
        return self.layer(result)

    return Net(forward, layer=nn.Linear(5, 5)), (torch.randn(6, 5),)


@pytest.mark.parametrize("name", CASES)
def test_fault_is_named_and_placed(name):
    build, rules, options = CASES[name]
    report = dpaudit.audit(*build(), **options)
    assert len(loud(report)) == len(rules), report
    assert all(found in allowed.split("|") for found, allowed in zip(loud(report), rules, strict=True)), report
    if "# culprit" in inspect.getsource(build):
        assert "# culprit" in report.findings[0].location.source, report
