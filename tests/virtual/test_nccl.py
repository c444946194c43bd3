"""NCCL's forms and refusals, on two ranks with virtual GPUs."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from dpaudit.virtual.machine import REFUSAL
from tests.distributed.jobs import DDP, batches, net, run, sgd, step

AVG = dist.ReduceOp.AVG


def on_gpus(script, *args, world=2, backend="nccl"):
    return run(script, *args, world=world, watch={"gpus": world}, backend=backend, timeout=20)


def values_of(rank, shape, dtype):
    return (torch.arange(torch.Size(shape).numel()) * 6 + 12 * rank - 24).view(shape).to(dtype)


def every_form(rank, shape, sizes, dtype):
    """Each result beside what one process computes from all ranks' tensors."""
    torch.cuda.set_device(rank)
    world = len(sizes)
    everyone = torch.stack([values_of(other, shape, dtype) for other in range(world)])
    own, mean = everyone[rank].cuda(), everyone.sum(0).div(world).to(dtype)

    def check(got, wanted):
        assert got.device == torch.device("cuda", rank)
        assert got.flatten().tolist() == wanted.flatten().tolist()

    for layout in ((world, *shape), (everyone.numel(),)):
        dist.all_gather_into_tensor(whole := own.new_empty(layout), own)
        check(whole, everyone)
        dist.reduce_scatter_tensor(part := torch.empty_like(own), whole)
        check(part, everyone[rank] * world)
        dist.reduce_scatter_tensor(part, whole, AVG)
        check(part, everyone[rank])
        check(whole, everyone)
    dist.all_gather(parts := [own.new_empty(own.numel()) for _ in sizes], own)
    check(torch.cat(parts), everyone)
    dist.all_reduce(averaged := own.clone(), AVG, async_op=True).wait()
    check(averaged, mean)
    dist.reduce(reduced := own.clone(), 1, AVG)
    check(reduced, mean if rank == 1 else everyone[rank])

    dist.all_reduce(flags := torch.tensor([True, rank == 0, False]).cuda())
    check(flags.view(torch.uint8), torch.tensor([1, 1, 0]))

    uneven = [values_of(other, (size, 2), dtype) for other, size in enumerate(sizes)]
    dist.all_gather(parts := [torch.empty_like(one).cuda() for one in uneven], uneven[rank].cuda())
    check(torch.cat(parts), torch.cat(uneven))
    dist.reduce_scatter(part := torch.empty_like(parts[rank]), parts)
    check(part, uneven[rank] * world)
    dist.all_to_all(received := [torch.empty_like(part) for _ in sizes], [one + rank for one in parts])
    check(torch.cat(received), torch.cat([uneven[rank] + other for other in range(world)]))


@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.lists(st.integers(1, 3), max_size=3),
    st.lists(st.integers(1, 4), min_size=2, max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.int64]),
)
def test_every_form_gives_what_one_process_computes(shape, sizes, dtype):
    assert on_gpus(every_form, tuple(shape), sizes, dtype, world=len(sizes)).is_quiet()


def uses_the_rest(rank):
    torch.cuda.set_device(rank)
    own = torch.full((2,), rank + 1.0, device="cuda")
    dist.all_reduce(scaled := own.clone(), dist._make_nccl_premul_sum(0.5))
    messages = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, other := own.clone(), 1 - rank)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    sent = dist.isend(own, 1 - rank).get_future()  # before either rank has posted its receive
    received = dist.irecv(torch.empty_like(own), 1 - rank).get_future().then(lambda future: future.value()[0].tolist())
    assert torch.futures.wait_all([sent, received])[1] == other.tolist()
    for work in (dist.isend(own, 1 - rank), dist.irecv(polled := torch.empty_like(own), 1 - rank))[::-1]:
        while not work.is_completed():
            time.sleep(0.001)
        assert work.wait() and work.wait() and polled.tolist() == other.tolist()
    turned = torch.arange(4.0, device="cuda").mul(1 - rank).view(2, 2).T
    dist.recv(turned, 0) if rank else dist.send(turned, 1)
    assert turned.tolist() == [[0, 2], [1, 3]]
    for op, expected in ((dist.ReduceOp.SUM, 3.0), (AVG, 1.5)):
        work = dist.reduce_scatter_tensor(part := own.new_zeros(1), own, op, async_op=True)
        assert work.get_future().wait()[0].item() == part.item() == expected
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    dist.all_reduce(torch.ones(1, 3, 2, 2, device="cuda").to(memory_format=torch.channels_last))
    dist.all_reduce(on_host := torch.ones(1), group=(side := dist.new_group(backend="gloo")))
    tuned = dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
    dist.barrier(tuned, device_ids=[rank])
    groups = (None, side, tuned, init_device_mesh("cuda", (2, 1)).get_group(1))
    model = DDP(net().cuda(), [rank])
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    optimizer = sgd(model)
    with model.join():
        for x, y in list(batches())[rank:]:
            step(model, optimizer, x, y.cuda())
    return scaled.tolist(), other.tolist(), objects, on_host.item(), ["nccl" in dist.get_backend(g) for g in groups]


def test_messages_objects_groups_and_hooks():
    outcome = on_gpus(uses_the_rest)
    assert outcome.is_quiet()
    assert outcome.values[0] == ([1.5, 1.5], [2.0, 2.0], [{"rank": 0}, {"rank": 1}], 2.0, [True, False, True, True])


def refused(rank, what):
    if what != "model on one GPU":
        torch.cuda.set_device(rank if what != "objects on one GPU" else 0)
    x = torch.ones(2, 3, device="cuda")
    calls = {
        "model on one GPU": lambda: DDP(net().cuda()),  # culprit
        "objects on one GPU": lambda: dist.all_gather_object([None, None], rank),  # culprit
        "host model": lambda: DDP(net()),  # culprit
        "host tensor": lambda: dist.all_reduce(torch.tensor(x.sum().item())),  # culprit
        "transposed": lambda: dist.broadcast(x.T, 0),  # culprit
        "column": lambda: dist.all_gather([x.new_empty(2), x.new_empty(2)], x[:, 0]),  # culprit
        "int16": lambda: dist.broadcast(x.short(), 0),  # culprit
        "bitwise": lambda: dist.all_reduce(x.long(), dist.ReduceOp.BOR),  # culprit
        "any source": lambda: dist.recv(x),  # culprit
    }
    calls[what]()


@pytest.mark.parametrize(
    ("what", "words", "error"),
    [
        ("model on one GPU", "rank 0 and rank 1 both use cuda:0 in DistributedDataParallel", "Duplicate GPU"),
        ("objects on one GPU", "both use cuda:0 in all_gather", "Duplicate GPU"),
        ("host model", "DistributedDataParallel is given a tensor on the host", "device type cpu"),
        ("host tensor", "all_reduce is given a tensor on the host", "device type cpu"),
        ("transposed", "strides are (1, 3)", "ValueError: Tensors must be contiguous"),
        ("column", "all_gather is given a tensor that is not contiguous", "must be contiguous"),
        ("int16", "int16", "TypeError"),
        ("bitwise", "ReduceOp.BOR", "ValueError"),
        ("any source", "names no source", "recvAnysource"),
    ],
)
def test_what_nccl_refuses_is_a_finding(what, words, error):
    outcome = on_gpus(refused, what)
    outcome.blames("nccl-refusal", words)
    assert error in "".join(outcome.errors.values())
    advice = outcome.only("nccl-refusal").help
    assert advice.startswith("call torch.cuda.set_device") == (what == "model on one GPU")


def is_refused_one_after_another(rank):
    torch.cuda.set_device(rank)
    x, errors = torch.ones(4, 4, device="cuda"), []
    model = DDP(torch.nn.Embedding(4, 2, sparse=True).cuda())
    for call in (
        lambda: dist.all_reduce(x.to_sparse()),
        lambda: dist.broadcast(x.to_sparse(), 0),
        lambda: dist.recv(x[:, 0], 0) if rank else dist.send(x[:, 0], 1),
        lambda: dist.gather(x[:, 0], None if rank else [x.new_empty(4), x.new_empty(4)]),
        lambda: dist.scatter(x[:, 0], None if rank else [x[1], x[2]]),
        lambda: dist.reduce_scatter_tensor(x.new_empty(2), x[:, 0]),
        lambda: dist.all_reduce(x.to(torch.float8_e4m3fnuz)),
        lambda: model(torch.tensor([rank]).cuda()).sum().backward(),
    ):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            call()
        errors.append(getattr(raised.value, REFUSAL).message)
    return errors


def test_sparse_strided_and_float8_operands_are_refused():
    outcome = on_gpus(is_refused_one_after_another)
    assert not outcome.errors, outcome.errors[min(outcome.errors)]
    words = [*["a sparse tensor"] * 2, "one block", "not contiguous", *["one block"] * 2, "float8", "DDP averages"]
    for messages in outcome.values.values():
        assert [word for word, message in zip(words, messages, strict=True) if word not in message] == []


def sends_what_gloo_would_refuse(rank):
    """NCCL sends raw memory, whatever its dtype, and whether or not autograd follows it."""
    torch.cuda.set_device(rank)
    everyone = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="cuda")
    kinds = {
        "result": lambda tensor: tensor.clone().requires_grad_() * 1,
        "leaf": lambda tensor: tensor.clone().requires_grad_(),
        "float8": lambda tensor: tensor.to(torch.float8_e4m3fn),
    }

    def check(got, wanted):
        assert torch.cat([part.float().flatten() for part in got]).tolist() == wanted.flatten().tolist(), kind

    for kind, convert in kinds.items():
        for fresh in (lambda tensor: convert(tensor).detach(), convert):  # noqa: B023
            mine, zeros = convert(everyone[rank]), torch.zeros_like(everyone)
            dist.all_gather_into_tensor(whole := fresh(zeros.flatten()), mine)
            check([whole], everyone)
            dist.all_gather(parts := list(map(fresh, zeros)), mine)
            check(parts, everyone)
            dist.gather(mine, parts := list(map(fresh, zeros)) if rank else None, dst=1)
            check(parts or [everyone], everyone)
            dist.scatter(part := fresh(zeros[0]), list(map(convert, everyone)) if rank else None, src=1)
            check([part], everyone[rank])
            dist.all_to_all_single(part := fresh(zeros[0]), mine)
            check([part], everyone[:, rank])
            dist.broadcast(part := fresh(everyone[rank]), 1)
            check([part], everyone[1])
            dist.recv(part := fresh(zeros[0]), 0) if rank else dist.send(part := mine, 1)
            check([part], everyone[0])
            if kind != "float8" or torch.__version__ >= "2.8":
                dist.all_reduce(part := fresh(everyone[rank]))
                check([part], everyone.sum(0))
                dist.reduce_scatter_tensor(part := fresh(zeros[0, :1]), mine)
                check([part], everyone.sum(0)[rank])
    dist.all_reduce(total := (leaf := kinds["leaf"](everyone[rank])) * 2)
    total.sum().backward()
    check([leaf.grad], torch.full_like(leaf, 2))
    gathered = functional.all_gather_tensor(everyone[rank].to(torch.float8_e4m3fn), 0, dist.group.WORLD)
    check([functional.wait_tensor(gathered)], everyone)


def test_tensors_that_need_a_gradient_and_float8_are_sent():
    outcome = on_gpus(sends_what_gloo_would_refuse)
    assert not outcome.errors, outcome.errors[min(outcome.errors)]
    assert outcome.is_quiet()


def outcomes_on_one_rank(rank):
    torch.cuda.set_device(rank)
    x, outcomes = torch.ones(4, 4, device="cuda"), {}
    small = x.to(torch.float8_e4m3fn)
    for name, call in {
        "gradient": lambda: dist.all_gather_into_tensor(torch.empty_like(x), x.clone().requires_grad_() * 1),
        "float8 gather": lambda: dist.all_gather_into_tensor(torch.empty_like(small), small),
        "float8 sum": lambda: dist.all_reduce(small),
        "fnuz sum": lambda: dist.all_reduce(x.to(torch.float8_e4m3fnuz)),
        "sparse sum": lambda: dist.all_reduce(x.to_sparse()),
        "sparse broadcast": lambda: dist.broadcast(x.to_sparse(), 0),
        "column gather": lambda: dist.gather(x[:, 0], [x.new_empty(4)]),
    }.items():
        try:
            outcomes[name] = call()
        except (RuntimeError, ValueError):
            outcomes[name] = "refused"
    return outcomes


@pytest.mark.gpu
def test_nccl_takes_and_refuses_what_its_emulation_does():
    real = run(outcomes_on_one_rank, world=1, watch=None, backend="nccl")
    assert real.values[0] == on_gpus(outcomes_on_one_rank, world=1).values[0]


def sees_its_own_gpu_alone(rank):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    dist.all_reduce(total := torch.ones(1, device="cuda:0"))
    dist.all_reduce(on_host := torch.ones(2, 2).T.contiguous())
    return total.item(), on_host.sum().item()


def test_a_gpu_zero_of_each_ranks_own_and_a_backend_for_the_host_are_accepted():
    outcome = on_gpus(sees_its_own_gpu_alone, backend="cpu:gloo,cuda:nccl")
    assert outcome.is_quiet()
    assert outcome.values[1] == (2.0, 8.0)


def normalises(rank):
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    for shape, affine in itertools.product([(5, 3), (5, 3, 4), (5, 3, 2, 2)], [True, False]):
        x, direction, rows = torch.randn(shape).cuda(), torch.randn(shape).cuda(), slice(rank, None, 2)
        layer = torch.nn.SyncBatchNorm(3, affine=affine).cuda()
        copies = [part.detach().normal_().clone().requires_grad_() for part in layer.parameters()]
        output = layer(share := x[rows].clone().requires_grad_()).relu_()
        output.backward(direction[rows])
        wanted = F.batch_norm(x.requires_grad_(), None, None, *copies, training=True).relu()
        wanted.backward(direction)
        torch.testing.assert_close((output, share.grad), (wanted[rows], x.grad[rows]))
        for part, whole in zip(layer.parameters(), copies, strict=True):
            dist.all_reduce(part.grad)
            torch.testing.assert_close(part.grad, whole.grad)


def test_sync_batch_norm_has_the_gradients_of_the_global_batch():
    outcome = on_gpus(normalises)
    assert not outcome.errors, outcome.errors[min(outcome.errors)]


def drops_out_of_other_sizes(rank):
    torch.cuda.set_device(rank)
    torch.manual_seed(0)
    x = torch.ones(1, 2, 8 + 50 * rank, 4, device="cuda", requires_grad=True)
    dropped = checkpoint(F.dropout, x, use_reentrant=False)
    dropped.sum().backward()
    assert x.grad.equal(dropped) and not dropped.equal(F.dropout(x))
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    if rank:
        F.dropout(x, training=False)
    return torch.randperm(20).tolist()


def test_dropout_on_the_gpus_leaves_the_ranks_shuffling_alike():
    outcome = on_gpus(drops_out_of_other_sizes)
    assert not outcome.errors and outcome.values[0] == outcome.values[1], outcome.errors


def shards(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial

    torch.cuda.set_device(rank)
    mesh = init_device_mesh("cuda", (2,))
    mean = DTensor.from_local(torch.full((2,), float(rank), device="cuda"), mesh, [Partial("avg")]).full_tensor()
    whole, sharded = net().cuda(), net().cuda()
    sharded.load_state_dict(whole.state_dict())
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    x, y = torch.randn(8, 6).cuda(), torch.randint(3, (8,)).cuda()
    for model, rows in ((whole, slice(None)), (sharded, slice(rank, None, 2))):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(2):
            step(model, optimizer, x[rows], y[rows])
    weight = sharded[0].weight.full_tensor()
    gathered = functional.all_gather_into_tensor_coalesced([y[:1] * 0 + rank, x[:0], x[:1, :1] * 0 - rank], mesh)
    assert [part.tolist() for part in gathered] == [[0, 1], [], [[0.0], [-1.0]]]
    torch.testing.assert_close(weight, whole[0].weight)
    return mean.tolist(), str(mean.device), str(weight.device)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions have no public FSDP2")
def test_fsdp2_and_dtensor_equal_one_device():
    outcome = on_gpus(shards)
    assert not outcome.errors, outcome.errors[min(outcome.errors)]
    assert outcome.values[1] == ([0.5, 0.5], "cuda:1", "cuda:1")
