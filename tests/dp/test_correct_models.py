"""Correct models that look suspicious. None may raise an alarm."""

import collections
import functools
import logging
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import dpaudit
from tests.dp.models import Net

CASES = {}


def case(replicas=2, **options):
    def register(build):
        CASES[build.__name__] = build, dict(options, replicas=replicas)
        return build

    return register


@case(replicas=3)
def variational_sampling():
    def forward(self, x):
        mean, log_scale = self.encode(x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, log_scale.exp())
        sample = posterior.rsample()
        token = torch.distributions.Categorical(logits=sample).sample()
        return sample, token, F.gumbel_softmax(sample, hard=True)

    return Net(forward, encode=nn.Linear(5, 8)), (torch.randn(7, 5),)


@case()
def masked_autoencoder_shuffles_patches():
    def forward(self, x):
        order = torch.rand(x.shape[:2], device=x.device).argsort(1)[:, :3]
        return self.head(x.gather(1, order[..., None].expand(-1, -1, 4)))

    return Net(forward, head=nn.Linear(4, 2)), (torch.randn(6, 6, 4),)


@case(replicas=3)
def teacher_forcing_by_python_random():
    def forward(self, x):
        state, steps = None, []
        for step in x.unbind(1):
            state = self.cell(step if state is None or random.random() < 0.5 else state, state)
            steps.append(state)
        return torch.stack(steps, 1)

    return Net(forward, cell=nn.GRUCell(4, 4)), (torch.randn(6, 5, 4),)


@case(replicas=3)
def old_style_moves_to_the_gpu():
    def forward(self, x):
        ones, zeros = torch.ones(len(x), 5), torch.zeros(5)
        if x.is_cuda:
            ones, zeros = ones.cuda(x.get_device()), zeros.cuda()
        return self.head(x + ones + zeros + torch.arange(5).type_as(x))

    return Net(forward, head=nn.Linear(5, 2)), (torch.randn(6, 5),)


@case()
def spectral_and_weight_norm():
    norms = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm
    return nn.Sequential(*(norm(nn.Linear(5, 5)) for norm in norms)), (torch.randn(6, 5),)


@case(replicas=3)
def both_kinds_of_checkpoint_with_dropout():
    def forward(self, x):
        return checkpoint(self.block, checkpoint(self.block, self.first(x), use_reentrant=True), use_reentrant=False)

    block = nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.4), nn.Tanh())
    return Net(forward, first=nn.Linear(5, 5), block=block), (torch.randn(7, 5),)


@case()
def nan_and_inf_in_the_output():
    def forward(self, x):
        y = self.head(x)
        return y.log(), y.masked_fill(y < 0, -torch.inf)

    return Net(forward, head=nn.Linear(5, 4)), (torch.randn(6, 5),)


@case()
def physics_loss_differentiates_inside_forward():
    def forward(self, x):
        x = x.requires_grad_()
        return torch.autograd.grad(self.field(x).tanh().sum(), x, create_graph=True)[0]

    return Net(forward, field=nn.Linear(3, 4)), (torch.randn(6, 3),)


@case(replicas=3)
def cache_keyed_by_device():
    def forward(self, x):
        key = x.size(1), x.device
        if key not in self.tables:
            self.tables[key] = torch.linspace(0, 1, x.size(1), device=x.device)
        self.latest[x.device] = x.detach()
        return self.head(x + self.tables[key])

    return Net(forward, head=nn.Linear(5, 2), tables={}, latest={}), (torch.randn(6, 5),)


@case(replicas=3)
def softmax_stabilised_by_the_batch_maximum():
    def forward(self, x):
        x.mul_(2)
        scores = self.head(x)
        weights = (scores - scores.max()).exp()
        return weights / weights.sum(1, keepdim=True)

    return Net(forward, head=nn.Linear(5, 4)), (torch.randn(7, 5),)


@case()
def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(2)), (torch.randn(6, 5),)


@case()
def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.5), nn.Linear(4, 2))), (torch.randn(6, 5),)


@case()
def scripted_child():
    return Net(lambda self, x: self.b(self.layer(x) + x), layer=torch.jit.script(nn.Linear(5, 5)), b=nn.Linear(5, 2)), (
        torch.randn(6, 5),
    )


@case()
def traced():
    return torch.jit.trace(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), torch.randn(6, 5)), (torch.randn(6, 5),)


@case()
def compiled():
    return torch.compile(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), backend="eager"), (torch.randn(6, 5),)


@case()
def compiled_child():
    return nn.Sequential(torch.compile(nn.Linear(5, 4), backend="eager"), nn.Linear(4, 2)), (torch.randn(6, 5),)


@case()
def compiled_function():
    g = torch.compile(lambda x: x.sin(), backend="eager")
    return Net(lambda self, x: g(self.layer(x)), layer=nn.Linear(5, 2)), (torch.randn(6, 5),)


@case()
def tied_weights():
    m = Net(lambda self, x: self.o(self.e(x)), e=nn.Embedding(9, 4), o=nn.Linear(4, 9))
    m.o.weight = m.e.weight
    return m, (torch.randint(9, (6, 3)),)


@case()
def sparse_embedding():
    return nn.Embedding(9, 4, sparse=True), (torch.randint(9, (6, 3)),)


@case()
def complex_numbers():
    return Net(
        lambda self, x: torch.fft.rfft(self.layer(x)) * self.w,
        layer=nn.Linear(5, 6),
        w=nn.Parameter(torch.randn(4, dtype=torch.cfloat)),
    ), (torch.randn(6, 5),)


@case()
def double_precision():
    return nn.Linear(5, 3).double(), (torch.randn(6, 5).double(),)


@case()
def half_precision():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 3)).half(), (torch.randn(7, 64).half(),)


@case()
def sum_that_cancels():
    return Net(
        lambda self, x: (lambda h: (h - h.mean(1, keepdim=True)).sum(1))(self.layer(x)), layer=nn.Linear(300, 500)
    ), (torch.randn(7, 300),)


@case(replicas=3)
def loop_over_samples_with_noise():
    return Net(
        lambda self, x: torch.stack([F.dropout(self.layer(r), 0.5) + torch.rand_like(r) for r in x]),
        layer=nn.Linear(5, 5),
    ), (torch.randn(7, 5),)


@case()
def noise_from_numpy():
    return Net(
        lambda self, x: self.layer(x + torch.from_numpy(np.random.randn(*x.shape)).to(x)), layer=nn.Linear(5, 5)
    ), (torch.randn(6, 5),)


@case()
def noise_from_its_own_generator():
    return Net(
        lambda self, x: self.layer(x + torch.tensor(self.g.normal(size=x.shape)).to(x)),
        layer=nn.Linear(5, 5),
        g=np.random.default_rng(0),
    ), (torch.randn(6, 5),)


@case()
def noise_that_cannot_be_seeded():
    return Net(
        lambda self, x: self.layer(x + torch.tensor(np.random.default_rng().normal(size=x.shape)).to(x)),
        layer=nn.Linear(5, 5),
    ), (torch.randn(6, 5),)


@case()
def beta_distribution():
    return Net(
        lambda self, x: self.layer(x) * torch.distributions.Beta(x.exp(), x.exp()).rsample(), layer=nn.Linear(5, 5)
    ), (torch.randn(6, 5),)


@case()
def list_as_long_as_the_batch_that_is_no_data():
    return Net(lambda self, x, names, cfg: self.layer(x) * len(names) * cfg.k, layer=nn.Linear(5, 5)), (
        torch.randn(4, 5),
        list("abcd"),
        types.SimpleNamespace(k=2),
    )


@case()
def list_of_feature_maps():
    return Net(lambda self, xs: [self.layer(x) for x in xs], layer=nn.Linear(5, 5)), (
        [torch.randn(2, 5), torch.randn(2, 3, 5)],
    )


@case()
def flat_labels():
    return Net(
        lambda self, x, y: F.cross_entropy(self.layer(x).flatten(0, 1), y, reduction="none"), layer=nn.Linear(5, 5)
    ), (torch.randn(4, 3, 5), torch.randint(5, (12,)))


@case()
def masked_select():
    return Net(lambda self, x, m: self.layer(x[m]), layer=nn.Linear(5, 5)), (
        torch.randn(4, 3, 5),
        torch.randn(4, 3) > 0,
    )


@case()
def one_replica_selects_all_rows():
    return Net(lambda self, x, m: self.layer(x[m]), layer=nn.Linear(5, 5)), (
        torch.randn(4, 5),
        torch.tensor([1, 1, 0, 0]).bool(),
    )


@case()
def parameter_containers():
    return Net(
        lambda self, x: sum(x * p for p in self.p) + self.d["a"],
        p=nn.ParameterList([torch.randn(5), torch.randn(5)]),
        d=nn.ParameterDict({"a": torch.randn(5)}),
    ), (torch.randn(4, 5),)


@case()
def host_scalars_and_indices():
    return Net(
        lambda self, x: self.layer(x)[:, self.idx] * self.t,
        layer=nn.Linear(5, 5),
        t=torch.tensor(2.0),
        idx=torch.tensor([0, 2]),
    ), (torch.randn(4, 5),)


@case()
def remembers_batch_size_and_device():
    def forward(self, x):
        self.bs = len(x)
        self.dev = x.device
        self.h = torch.zeros(self.bs, 5, device=self.dev)
        return self.layer(x + self.h)

    return Net(forward, layer=nn.Linear(5, 5)), (torch.randn(4, 5),)


@case()
def attribute_hands_a_value_to_another_function():
    def forward(self, x):
        self.h = self.layer(x)
        return finish(self)

    def finish(self):
        return self.h.relu()

    return Net(forward, layer=nn.Linear(5, 5)), (torch.randn(4, 5),)


@case()
def recurrent_state_reset_on_every_call():
    def forward(self, x):
        self.hidden = x.new_zeros(1, len(x), 4)
        out, self.hidden = self.rnn(x, self.hidden)
        return out

    return Net(forward, rnn=nn.GRU(5, 4, batch_first=True)), (torch.randn(4, 3, 5),)


@case()
def weights_clamped_in_place():
    def forward(self, x):
        self.layer.weight.data.clamp_(-0.1, 0.1)
        return self.layer(x)

    return Net(forward, layer=nn.Linear(5, 5)), (torch.randn(4, 5),)


@case()
def weights_masked_in_place():
    def forward(self, x):
        self.layer.weight.data *= self.m
        return self.layer(x)

    return Net(forward, buffers="m", layer=nn.Linear(5, 5), m=(torch.randn(5, 5) > 0).float()), (torch.randn(4, 5),)


@case()
def pruned():
    return prune.l1_unstructured(nn.Linear(5, 5), "weight", 0.5), (torch.randn(4, 5),)


@case()
def hook_based_weight_norm():
    return nn.utils.weight_norm(nn.Linear(5, 5)), (torch.randn(4, 5),)


@case()
def gradient_reversal():
    class G(torch.autograd.Function):
        @staticmethod
        def forward(c, x):
            return x.view_as(x)

        @staticmethod
        def backward(c, g):
            return -g * torch.ones(1, device=g.device)

    return Net(lambda self, x: self.b(G.apply(self.layer(x))), layer=nn.Linear(5, 5), b=nn.Linear(5, 2)), (
        torch.randn(4, 5),
    )


@case()
def parameters_asked_with_a_default():
    return Net(lambda self, x: self.layer(x.to(next(self.parameters(), x).dtype)), layer=nn.Linear(5, 5)), (
        torch.randn(4, 5),
    )


@case()
def instance_norm_and_other_dropouts():
    return nn.Sequential(
        nn.Conv1d(2, 3, 1), nn.InstanceNorm1d(3, affine=True), nn.Dropout1d(), nn.RReLU(), nn.AlphaDropout()
    ), (torch.randn(4, 2, 7),)


@case()
def fractional_pooling():
    return nn.FractionalMaxPool2d(2, output_size=3), (torch.randn(4, 2, 7, 7),)


@case(replicas=4)
def one_sample():
    return nn.Sequential(nn.Linear(5, 3)), (torch.randn(1, 5),)


@case()
def empty_batch():
    return nn.Linear(5, 3), (torch.randn(0, 5),)


@case(dim=-1)
def batch_on_the_last_axis():
    return Net(lambda self, x: self.layer(x.T).T, layer=nn.Linear(5, 3)), (torch.randn(5, 6),)


@case()
def token_ids_all_one():
    return nn.Embedding(2, 3), (torch.ones(4, 3, dtype=torch.long),)


@case()
def token_ids_all_zero():
    return nn.Embedding(1, 3), (torch.zeros(4, 3, dtype=torch.long),)


@case()
def nested_named_tuple():
    Output = collections.namedtuple("O", "a b")
    return Net(lambda self, x: Output(self.layer(x), {"k": (x, None)}), layer=nn.Linear(5, 3)), (torch.randn(4, 5),)


@case()
def values_and_indices():
    return Net(lambda self, x: self.layer(x).max(1), layer=nn.Linear(5, 3)), (torch.randn(4, 5),)


@case()
def early_exit():
    def forward(self, x):
        done = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        for _ in range(20):
            x = torch.where(done[:, None], x, x * 0.7)
            done = x.norm(dim=1) < 0.5
            if done.all():
                break
        return self.layer(x)

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(6, 5) * torch.arange(1, 7)[:, None],)


@case()
def trimmed_to_the_longest():
    def forward(self, x, n):
        x = x[:, : n.max()]
        m = torch.arange(x.size(1), device=x.device) < n[:, None]
        return (self.layer(x) * m[..., None]).sum(1)

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(4, 6, 5), torch.tensor([6, 3, 2, 2]))


@case()
def autocast_inside_forward():
    def forward(self, x):
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            return self.layer(x).float()

    return Net(forward, layer=nn.Linear(50, 30)), (torch.randn(6, 50),)


@case()
def vmap_inside_forward():
    return Net(lambda self, x: torch.vmap(lambda r: self.layer(r).softmax(0))(x), layer=nn.Linear(5, 3)), (
        torch.randn(6, 5),
    )


@case()
def sparse_buffer():
    return Net(
        lambda self, x: torch.sparse.mm(self.adj, self.layer(x).T).T,
        buffers=["adj"],
        layer=nn.Linear(5, 3),
        adj=torch.eye(3).to_sparse(),
    ), (torch.randn(6, 5),)


@case()
def holds_a_lock():
    def forward(self, x):
        with self.lock:
            return self.layer(x)

    return Net(forward, layer=nn.Linear(5, 3), lock=threading.Lock()), (torch.randn(6, 5),)


@case()
def function_cache_keyed_by_device():
    @functools.lru_cache
    def tab(n, d):
        return torch.arange(n, device=d)

    return Net(lambda self, x: self.layer(x + tab(5, x.device)), layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


@case()
def buffer_built_on_first_use():
    def forward(self, x):
        if self.t is None or len(self.t) < x.size(1):
            self.register_buffer("t", torch.arange(x.size(1), device=x.device), persistent=False)
        return x + self.t

    return Net(forward, buffers=["t"], t=None), (torch.randn(6, 5),)


@case()
def rejection_sampling():
    def forward(self, x):
        while (i := int(torch.randint(5, ()))) == 2:
            pass
        return x[:, i]

    return Net(forward), (torch.randn(6, 5),)


@case()
def ctc_loss():
    return Net(
        lambda self, x, y, a, b: F.ctc_loss(self.layer(x).log_softmax(2).transpose(0, 1), y, a, b, reduction="none"),
        layer=nn.Linear(5, 4),
    ), (torch.randn(4, 7, 5), torch.randint(1, 4, (4, 3)), torch.tensor([7, 6, 5, 7]), torch.tensor([3, 2, 1, 2]))


@case()
def noisy_linear():
    def forward(self, x):
        self.eps.normal_()
        return F.linear(x, self.w + self.eps)

    return Net(forward, buffers=["eps"], w=nn.Parameter(torch.randn(3, 5)), eps=torch.zeros(3, 5)), (torch.randn(6, 5),)


@case()
def batch_shaped_noise():
    def forward(self, x):
        return x + self.n.repeat(*x.shape).normal_()

    return Net(forward, buffers=["n"], n=torch.tensor(0.0)), (torch.randn(6, 5),)


@case()
def legacy_constructors():
    return Net(
        lambda self, x: self.layer(
            x + torch.cuda.FloatTensor(len(x), 5).fill_(1) + x.new(len(x), 5).zero_() + torch.Tensor([1.0]).to(x.device)
        ),
        layer=nn.Linear(5, 3),
    ), (torch.randn(6, 5),)


@case()
def attention_with_weights():
    return Net(lambda self, x: self.layer(x, x, x), layer=nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)), (
        torch.randn(6, 6, 4),
    )


@case()
def weight_standardisation():
    return Net(
        lambda self, x: F.linear(x, F.batch_norm(self.w[None], None, None, training=True)[0]),
        w=nn.Parameter(torch.randn(3, 5)),
    ), (torch.randn(6, 5),)


@case()
def forty_layers():
    return nn.Sequential(*[m for _ in range(40) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())]), (
        torch.randn(7, 64),
    )


@case(replicas=3)
def chaotic_recurrence():
    def forward(self, x):
        for _ in range(40):
            x = (self.layer(x) * 6).tanh()
        return x

    return Net(forward, layer=nn.Linear(200, 200)), (torch.randn(7, 200),)


@case()
def buffer_assigned_through_data():
    def forward(self, x):
        self.m.data = self.m + 1
        return self.layer(x)

    return Net(forward, buffers=["m"], layer=nn.Linear(5, 3), m=torch.randn(5)), (torch.randn(6, 5),)


@case()
def arguments_that_link_to_everything():
    owner = types.SimpleNamespace(log=logging.getLogger("a.b"), vocabulary=dict.fromkeys(range(50_000)))
    owner.self = owner
    return Net(lambda self, x, owner: self.layer(x), layer=nn.Linear(5, 3)), (torch.randn(6, 5), owner)


@case()
def rebuilds_a_module_around_the_same_weights():
    def forward(self, x):
        self.block = nn.Sequential(self.layer, nn.Tanh())
        return self.block(x)

    return Net(forward, layer=nn.Linear(5, 3)), (torch.randn(6, 5),)


# All that the reports may leave out, so that a check that is switched off fails here.
VALUES, SCRIPTED = "the values of output", "the inside of scripted modules"
# Whether chunks round as the whole batch does depends on the processor, and these outputs are nothing but rounding.
ALL_ROUNDING = ("chaotic_recurrence", "sum_that_cancels")
NOT_CHECKED = {
    "lazy": ["the first call of lazy modules"],
    "scripted": [VALUES, SCRIPTED],
    "scripted_child": [SCRIPTED],
    "traced": [SCRIPTED],
    "compiled": ["compiled code"],
    "compiled_child": ["compiled code"],
    "noise_from_numpy": [VALUES, "gradients"],
    "noise_from_its_own_generator": [VALUES, "gradients"],
    "noise_that_cannot_be_seeded": [VALUES, "gradients"],
    "one_replica_selects_all_rows": ["gradients"],
    "fractional_pooling": [VALUES],
    "one_sample": ["Sequential on several devices"],
    "empty_batch": ["Linear on several devices", "gradients"],
}


@pytest.mark.parametrize("name", CASES)
def test_no_alarm(name):
    if name.startswith(("scripted", "traced")) and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    build, options = CASES[name]
    report = dpaudit.audit(*build(), **options)
    assert report.verdict == ("inconclusive" if name in ("one_sample", "empty_batch") else "passed"), report
    expected = [[], [VALUES, "gradients"]] if name in ALL_ROUNDING else [NOT_CHECKED.get(name, [])]
    assert [skip.what for skip in report.not_checked] in expected, report
    assert all(record.one_device_shape is not None for record in report.outputs)
