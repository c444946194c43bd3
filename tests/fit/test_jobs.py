"""Whole scripts, held to the arithmetic of their tensors."""

import importlib.util
import json

import pytest
import torch

import dpaudit

MIB, GIB = 2**20, 2**30

TRAINING = """
    model = nn.Sequential(*(nn.Linear(2**15, 2**15, bias=False) for _ in range(8))).cuda()  # 32 GiB
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        loss = model(torch.randn(int(sys.argv[1]), 2**15, device="cuda")).mean()
        assert torch.isfinite(loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), "model.pt") if torch.__version__ >= "2.5" else None
    print("peak", torch.cuda.max_memory_allocated(), torch.cuda.get_device_properties(0).total_memory)
"""


def parts(gpu):
    return {part.name: part.size for part in gpu.parts}


def rules(report):
    return [finding.rule for finding in report.findings]


def test_a_job_far_larger_than_this_machine(fit, capfd, tmp_path):
    report = fit(TRAINING, 4, card="h100")
    (gpu,) = report.memory
    assert gpu.allocated == pytest.approx(5 * 32 * GIB, rel=0.001)  # weights, gradients, two moments and a temporary
    assert parts(gpu)["optimizer state"] == 64 * GIB and sum(parts(gpu).values()) == gpu.needed
    assert gpu.verdict == "does not fit" and rules(report) == ["out-of-memory"]
    assert report.findings[0].location.source == "optimizer.step()"
    assert "the optimizer's step 1" in report.findings[0].message
    assert {saving.change: saving.size for saving in gpu.savings}[
        "an optimizer with fused=True or foreach=False"
    ] == pytest.approx(32 * GIB, rel=0.001)
    assert f"peak {gpu.allocated} {gpu.capacity}" in capfd.readouterr().out
    assert not (tmp_path / "model.pt").exists()

    saved = json.loads(report.to_json())["memory"][0]
    assert [saved[name] for name in ("rank", "device", "needed", "capacity")] == [0, 0, gpu.needed, gpu.capacity]
    assert dpaudit.Report.from_json(report.to_json()).memory == report.memory
    assert "memory of GPU 0 over the step" in report.to_html() and "optimizer state" in str(report)


def test_the_three_verdicts_and_the_list_of_cards(fit):
    script = "table = torch.zeros(30 * 2**28, device='cuda')"
    report = fit(script)
    assert report.ok and "a100-40gb" in report.compared and "rtx-4090" not in report.compared
    assert fit(script, memory="40GB").ok
    assert fit(script, memory=report.memory[0].needed).verdict == "inconclusive"
    assert fit(script, memory="24g").verdict == "failed"


def test_the_search_confirms_its_answer(fit):
    script = "table = torch.zeros(int(sys.argv[1].removeprefix('--gib=')), 2**28, device='cuda')"
    report = fit(script, "--gib={}", memory="80GiB")
    assert report.ok and report.memory[0].allocated == report.largest_value * GIB
    assert not fit(script, f"--gib={report.largest_value + 1}", memory="80GiB").ok and report.largest_value > 70


def test_cudas_kernels_keep_less_than_the_cpus(fit, capfd):
    report = fit("""
        def kept(run):
            before = torch.cuda.memory_allocated()
            result = run()
            return (torch.cuda.memory_allocated() - before) // 2**20

        x = torch.randn(4, 8, 4096, 128, device="cuda", requires_grad=True)  # 64 MiB
        layer = nn.Linear(128, 128).cuda()
        layer(x)
        assert kept(lambda: F.dropout(x)) == 64 + 16
        assert kept(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)) == 64
        with torch.autocast("cuda", torch.bfloat16):
            assert kept(lambda: layer(x * 2)) == 32 + 32
        with torch.inference_mode():
            torch.cuda.reset_peak_memory_stats()
            assert kept(lambda: F.scaled_dot_product_attention(x, x, x)) == 64
            assert torch.cuda.max_memory_allocated() < 2**28
        whole_storage = F.mse_loss(torch.ones(64), torch.ones(64)).untyped_storage().nbytes() > 4
        assert kept(lambda: F.mse_loss(x, x)) == (64 if whole_storage else 0)
        half = x.bfloat16()
        F.scaled_dot_product_attention(half, half, half, half.new_zeros(4096, 4096))
    """)
    assert report.ok, capfd.readouterr().err
    assert "a100-40gb" in report.compared and "v100" not in report.compared  # it would keep the whole matrix there


@pytest.mark.parametrize("layer", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_run_padded_and_packed(fit, layer):
    report = fit(f"""
        layer = nn.{layer}(256, 1024, 2, batch_first=True, bidirectional=True).cuda()
        x = torch.randn(64, 256, 256, device="cuda")
        assert layer(x)[0].shape == (64, 256, 2048)
        packed = nn.utils.rnn.pack_padded_sequence(x.requires_grad_(), [256] * 32 + [100] * 32, batch_first=True)
        nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0].sum().backward()
        assert x.grad.shape == x.shape and all(weight.grad.shape == weight.shape for weight in layer.parameters())
    """)
    assert report.ok and report.memory[0].allocated > 4 * 128 * MIB


def test_host_data_stays_real_and_a_made_up_mask_is_bounded(fit):
    report = fit(
        """
        data = torch.arange(2**20, dtype=torch.float32)
        assert len(data[data < 1000]) == 1000
        labels = torch.arange(2**16).cuda()
        x = torch.randn(2**16, 2**16, device="cuda")  # 16 GiB
        assert len(x[labels < 10]) == 10
        chosen = x[x[:, 0] > 3]
        """,
        memory="24GB",
    )
    assert report.memory[0].allocated > 32 * GIB and report.memory[0].verdict == "too close to call"
    assert [skip for skip in report.not_checked if "train.py:12" in skip.what]


def test_data_parallel_fills_gpu_0(fit):
    report = fit(
        """
        model = nn.DataParallel(nn.Linear(64, 2**18)).cuda()
        for _ in range(2):
            F.cross_entropy(model(torch.randn(4096, 64)), torch.zeros(4096, dtype=torch.long).cuda()).backward()
        """,
        gpus=4,
        memory="8GB",
    )
    assert [(gpu.device, gpu.verdict) for gpu in report.memory] == [
        (0, "does not fit"),
        *((i, "fits") for i in (1, 2, 3)),
    ]
    assert GIB < report.memory[1].allocated < 1.5 * GIB and report.memory[0].allocated > 3 * 4 * GIB  # the logits
    assert "DataParallel" in report.memory[0].savings[0].change
    assert report.calls[0].outputs[0].chunks == ((1024, 2**18),) * 4


EVALUATION = """
    model = nn.Sequential(nn.Linear(16, 2**18), nn.Tanh(), nn.Linear(2**18, 2**10)).cuda().eval()
    kept = []
    with torch.set_grad_enabled(sys.argv[1] == "graph"):
        for (x,) in DataLoader(TensorDataset(torch.randn(2**16, 16)), 256):
            output = model(x.cuda())
            kept.append(output.cpu() if sys.argv[1] == "host" else output)
"""


def test_what_an_evaluation_keeps_is_counted_for_all_its_batches(fit):
    on_host, on_gpu, with_graph = (fit(EVALUATION, way, memory="16GB") for way in ("host", "gpu", "graph"))
    assert on_host.ok and on_gpu.ok
    assert on_gpu.memory[0].needed - on_host.memory[0].needed == pytest.approx(256 * MIB, rel=0.1)
    assert rules(with_graph) == ["memory-growth"] and with_graph.memory[0].needed > 64 * GIB
    assert any("torch.no_grad()" in saving.change for saving in with_graph.memory[0].savings)


def test_outputs_that_are_concatenated_are_counted_with_their_copy(fit):
    report = fit("""
        model, outputs = nn.Linear(16, 2**18).cuda().requires_grad_(False), None
        for (x,) in DataLoader(TensorDataset(torch.randn(2**14, 16)), 256):
            outputs = model(x.cuda()) if outputs is None else torch.cat([outputs, model(x.cuda())])
    """)
    assert 2 * 16 * GIB < report.memory[0].needed < 2 * 18 * GIB


@pytest.mark.parametrize("kept, expected", [("output", ["memory-growth"]), ("output.mean().detach()", [])])
def test_growth_with_every_step(fit, kept, expected):
    report = fit(f"""
        model, history = nn.Linear(16, 2**16).cuda(), []
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(6):
            output = model(torch.randn(64 + step, 16).cuda())
            output.mean().backward()
            optimizer.step()
            history.append({kept})
    """)
    assert rules(report) == expected


@pytest.mark.parametrize("leak, expected", [("None", []), ("output.detach() + 1", ["memory-growth"])])
def test_a_list_that_is_bounded_later_is_counted_in_full_and_is_no_leak(fit, leak, expected):
    report = fit(
        f"""
        from collections import deque

        def train(window):
            model, recent, latest, leaked = nn.Linear(16, 2**16).cuda(), [], deque(maxlen=200), []
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(5000):
                output = model(torch.randn(64, 16).cuda())  # 16 MiB
                output.mean().backward()
                optimizer.step()
                recent.append(output.detach()), latest.append(output.detach().clone()), leaked.append({leak})
                if len(recent) > window:
                    recent.pop(0)
            held = torch.cuda.memory_allocated()
            del output, recent, latest, leaked
            assert held - torch.cuda.memory_allocated() >= 8 * 2**24  # nothing else has kept them

        train(200)
        """,
        card="t4",
    )
    assert rules(report) == expected and not report.undecided
    assert report.memory[0].verdict == ("unknown" if expected else "fits")
    assert expected or report.memory[0].needed - report.memory[0].overhead == pytest.approx(400 * 16 * MIB, rel=0.05)


def test_a_middle_rank_that_needs_more_is_run(fit):
    report = fit(
        """
        import os

        torch.cuda.set_device(me := int(os.environ["LOCAL_RANK"]))
        table = torch.zeros(2**33 if me == 2 else 2**20, device="cuda")
        """,
        ranks=4,
        card="t4",
    )
    assert [gpu.verdict for gpu in report.memory] == ["fits", "fits", "does not fit", "fits"]


def test_lengths_that_vary_need_longest(fit):
    script = """
        samples = [torch.ones(5000 if index == 150 else 10 + index, dtype=torch.long) for index in range(400)]
        model = nn.Embedding(2, 2**16).cuda().eval()
        for tokens in DataLoader(samples, 4, collate_fn=nn.utils.rnn.pad_sequence):
            model(tokens.cuda())
    """
    report = fit(script, memory="40GB")
    assert report.verdict == "inconclusive" and "(5000, 4)" in report.undecided[0].reason
    assert "fit skipped them" in str(report) and "--quick" not in str(report)
    assert rules(fit(script, memory="4GB", longest=True)) == ["out-of-memory"]


@pytest.mark.parametrize(
    "options, verdict",
    [
        ("collate_fn=nn.utils.rnn.pad_sequence", "failed"),
        ("collate_fn=lambda batch: torch.stack([row[:10] for row in batch])", "passed"),
        ("collate_fn=nn.utils.rnn.pad_sequence, sampler=range(150)", "passed"),
        ("collate_fn=nn.utils.rnn.pad_sequence, sampler=range(399, 0, -1)", "failed"),
    ],
)
def test_a_rare_longer_sample_is_measured_by_default(fit, options, verdict):
    script = f"""
        samples = [torch.ones(5000 if index == 150 else 10, dtype=torch.long) for index in range(400)]
        model = nn.Embedding(2, 2**16).cuda().eval()
        for tokens in DataLoader(samples, 4, {options}):
            model(tokens.cuda())
    """
    assert fit(script, memory="4GB").verdict == verdict


@pytest.mark.parametrize(
    "script",
    [
        "torch.ones(2)",
        "torch.ones(2).cuda()\nraise ValueError",
        "nn.Embedding(9, 9, sparse=True).cuda()(torch.tensor([1]).cuda()).sum().backward()",
    ],
)
def test_what_was_not_forecast_is_never_said_to_fit(fit, script):
    report = fit(script, card="h100")
    assert report.verdict == "inconclusive" and all(gpu.verdict == "unknown" for gpu in report.memory)


@pytest.mark.parametrize(
    "way, ranks, weights, state",
    [("ddp", 64, 1, 1), ("zero", 8, 1, 8), ("fsdp1", 8, 8, 8), ("fsdp2", 64, 64, 64), ("tensor", 8, 8, 8)],
)
def test_each_rank_holds_its_share(fit, way, ranks, weights, state):
    report = fit("sharded.py", way, ranks=ranks, gpus=8, card="h100")
    assert report.ok and [(gpu.rank, gpu.device) for gpu in report.memory] == [(r, r % 8) for r in range(ranks)]
    held = {part.name: part.size for part in report.memory[0].timeline[-1].parts}
    assert held["weights"] == 2 * GIB // weights
    assert max(part.size for point in report.memory[0].timeline for part in point.parts if "state" in part.name) == (
        4 * GIB // state
    )
    advice = {saving.change: saving.size for saving in report.memory[0].savings if "FSDP" in saving.change}
    if way == "zero":  # the optimizer's state is sharded already
        gpu = report.memory[0]
        reserved = gpu.needed - gpu.overhead
        saved = 2 * GIB * (1 - 1 / ranks) * reserved / (reserved - parts(gpu).get("fragmentation", 0))
        assert advice == {"sharding the weights too, with ZeRO-3 or FSDP": pytest.approx(saved)}
    if way == "fsdp2":
        assert report.calls[0].parameters[0].chunks == ((256, 4096),) * 64


def test_a_rank_that_differs_keeps_its_own_figure(fit):
    allocated = [gpu.allocated for gpu in fit("sharded.py", "uneven", ranks=8).memory]
    assert [allocated[0] - size for size in allocated[1:]] == pytest.approx([4 * GIB] * 7, rel=0.01)


@pytest.mark.skipif(not importlib.util.find_spec("transformers") or torch.__version__ < "2.5", reason="too old")
def test_a_pretrained_model_costs_no_memory_and_generates_to_the_end(fit, capfd):
    report = fit("""
        import resource
        from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

        config = GPTNeoXConfig(num_hidden_layers=2, eos_token_id=0)  # 6 GB
        GPTNeoXForCausalLM(config).save_pretrained("model")
        model = GPTNeoXForCausalLM.from_pretrained("model", dtype=torch.bfloat16).cuda()
        assert model.generate(torch.ones(2, 8, dtype=torch.long).cuda(), max_new_tokens=5).shape == (2, 13)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20 * (1024 if sys.platform == "darwin" else 1)
    """)
    assert report.ok, capfd.readouterr().err
    assert parts(report.memory[0])["weights"] == pytest.approx(2 * 1.526e9, rel=0.01)


def test_a_peak_that_the_short_run_cannot_reach_is_inconclusive(fit):
    script = """
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for index, (x,) in enumerate(DataLoader(TensorDataset(torch.randn(4000, 4)), 4), 1):
            model(x.cuda()).sum().backward()
            if index % 500 == 0:
                optimizer.step()
    """
    assert ["second optimizer step" in skip.what for skip in fit(script, card="t4").undecided] == [True]


def test_work_that_comes_late_is_reached(fit, capfd):
    report = fit(
        """
        def train():
            model = nn.Sequential(nn.Linear(2**14, 2**14, bias=False).requires_grad_(False), nn.Linear(2**14, 1)).cuda()
            optimizer, step = torch.optim.AdamW(model.parameters()), 0
            for epoch in range(30):
                if epoch == 10:
                    model.requires_grad_(True)
                outputs = []
                for (x,) in DataLoader(TensorDataset(torch.zeros(6400, 1)), 64):
                    outputs.append(x.cuda().repeat(1, 2**14))  # 4 MiB for each of 100 batches
                    model(outputs[-1]).mean().backward()
                    optimizer.step(), optimizer.zero_grad()
                    step += 1
                    table = torch.empty(2**28, device="cuda")
                    with_table = torch.cuda.memory_allocated()
                    if step % 50 == 0:
                        print("validating")
                    del table
                    without_table = torch.cuda.memory_allocated()
                    assert with_table - without_table == 2**30  # watching the loop keeps nothing alive
            torch.empty(2**32, device="cuda")

        train()
        """,
        card="t4",
    )
    assert rules(report) == ["out-of-memory"] and "2**32" in report.findings[0].location.source and not report.undecided
    assert report.memory[0].allocated == pytest.approx((3 + 16) * GIB, rel=0.01)
    assert "validating" in capfd.readouterr().out


def test_what_skipped_steps_leave_open_is_inconclusive(fit):
    report = fit(
        """
        model = nn.Linear(16, 2**16).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(3):
            outputs = []
            for step in range(1000):
                output = model(torch.randn(64 + step % 7, 16).cuda())
                output.mean().backward(), optimizer.step(), outputs.append(output.detach())
        """,
        card="t4",
    )
    assert not report.findings and report.memory[0].verdict == "unknown"
    assert [skip.what.split()[:2] for skip in report.undecided] == [["other", "inputs"], ["the", "tensors"]]


def test_ranks_that_all_use_gpu_0_are_counted_together(fit):
    report = fit("table = torch.zeros(2**31, device='cuda:0')", ranks=4, memory="24GB")
    assert [(gpu.device, gpu.verdict) for gpu in report.memory] == [(0, "unknown")] * 4


def test_being_watched_keeps_no_tensor_alive(fit):
    report = fit("""
        import gc, time
        from dpaudit.processes.watchdog import TICK

        def wait_with_a_table():
            table = torch.zeros(2**28, device="cuda")
            time.sleep(2 * TICK)

        gc.disable()
        wait_with_a_table()
        time.sleep(TICK / 2)
        assert torch.cuda.memory_allocated() == 0
    """)
    assert report.ok


def test_growth_is_seen_in_a_loop_that_loads_one_batch_ahead(fit):
    report = fit("""
        import itertools

        model, kept = nn.Linear(16, 2**18).cuda().requires_grad_(False), []
        loader = DataLoader(TensorDataset(torch.randn(2**14, 16)), 256)
        for (x,), _ in itertools.pairwise(itertools.chain(loader, [None])):
            kept.append(model(x.cuda()))
    """)
    assert 16 * GIB < report.memory[0].needed < 18 * GIB
