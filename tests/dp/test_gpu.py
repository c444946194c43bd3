"""The real nn.DataParallel, with all its replicas on one GPU."""

import contextlib

import pytest
import torch
from torch import nn

import dpaudit
from dpaudit.core.batch import Batch
from tests.dp.models import VARIANTS, Classifier, Net, build_case, load_case, loud

pytestmark = pytest.mark.gpu

# Running these for real needs distinct GPUs, or ends in a device-side assert.
RUNNABLE = [
    (name, variant)
    for name, variant in VARIANTS
    if not (variant == "faulty" and getattr(load_case(name), "NEEDS_DEVICES", False))
    if (name, variant) != ("targets_carry_global_image_index", "faulty")
]


def on_gpu(case):
    batch = Batch(case["args"], case.get("kwargs", {}))
    return case["model"].cuda(), *batch.with_tensors(lambda path, t: t if "batch_sizes" in path else t.detach().cuda())


@pytest.mark.parametrize("name, variant", RUNNABLE)
def test_wrap_on_a_real_data_parallel_reports_what_the_emulator_does(name, variant):
    case = build_case(name, variant)
    emulated = dpaudit.audit(**case)
    model, args, kwargs = on_gpu(build_case(name, variant))
    parallel = dpaudit.wrap(nn.DataParallel(model, [0] * case["replicas"], dim=case.get("dim", 0)), on_finding="record")
    with contextlib.suppress(Exception):
        parallel(*args, **kwargs)
    real = dpaudit.get_report(parallel)
    assert real.calls[0].runner == "real"
    # A gathered loss is judged by its use, and this one has none.
    assert loud(real) == [rule for rule in loud(emulated) if rule not in ("scalar-gather", "biased-mean")], real
    assert real.inputs == emulated.inputs
    assert [(r.path, r.shape, r.one_device_shape) for r in real.outputs] == [
        (r.path, r.shape, r.one_device_shape) for r in emulated.outputs
    ]


@pytest.mark.parametrize("name, variant", sorted(set(VARIANTS) - set(RUNNABLE)))
def test_an_audit_on_the_gpu_finds_the_rest_and_keeps_cuda_usable(name, variant):
    case = build_case(name, variant)
    report = dpaudit.audit(*on_gpu(case), replicas=case["replicas"])
    assert report.findings[0].rule in load_case(name).RULES, report
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_training_is_bit_identical():
    def train(prepare):
        torch.manual_seed(0)
        layers = nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.Linear(4, 1)
        model = prepare(nn.DataParallel(nn.Sequential(*layers).cuda(), [0, 0, 0]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for size in (9, 9, 5):
            optimizer.zero_grad()
            model(torch.randn(size, 4, device="cuda")).square().mean().backward()
            optimizer.step()
        return [value.tolist() for value in (*model.parameters(), torch.rand(1, device="cuda"))]

    assert train(dpaudit.wrap) == train(lambda model: model)


def test_a_known_call_does_not_wait_for_the_gpu():
    model = dpaudit.wrap(nn.DataParallel(Classifier(batch_first=True).cuda(), [0, 0]))
    model(x := torch.randn(4, 3, 2, device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert dpaudit.get_report(model).calls[0].count == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tf32_and_half_precision_rounding_pass(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    body = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.Linear(28, 256), nn.Linear(256, 64))
    model = Net(lambda self, x: (y := self.body(x), y.argmax(1)), body=body).to("cuda", dtype)
    report = dpaudit.audit(model, torch.randn(13, 32, 32, 32).to("cuda", dtype), replicas=4)
    assert report.ok, report


def test_a_batch_that_does_not_fit_is_shrunk():
    per_sample = torch.cuda.mem_get_info()[1] // 20
    model = Net(
        lambda self, x: self.head(x) + x.new_empty(len(x), per_sample, dtype=torch.uint8)[:, :1] * 0,
        head=nn.Linear(2, 2),
    )
    report = dpaudit.audit(model.cuda(), torch.randn(32, 2, device="cuda"), replicas=4)
    torch.cuda.empty_cache()
    assert report.ok and "does not fit" in report.not_checked[0].reason, report


def test_draws_of_other_sizes_are_not_taken_for_equal_ones():
    """A GPU's RNG state moves as far for a chunk as for the batch. The ties make the audit use real draws too."""

    def forward(self, x):
        order = torch.zeros(x.shape[1], device=x.device).sort().indices.sort().values
        return self.layer(x[:, order] * torch.empty_like(x).uniform_(0.9, 1.1))

    report = dpaudit.audit(Net(forward, layer=nn.Linear(64, 3)).cuda(), torch.randn(6, 64).cuda(), replicas=3)
    assert report.ok, report
