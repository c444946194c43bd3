"""What may be said to fit, from traces that are written out, and the search over a script that is only pretended."""

from collections import Counter

import pytest

from dpaudit import Report
from dpaudit.cli.output import ExitStatus, status_of
from dpaudit.fit import driver, search
from dpaudit.fit.driver import Request
from dpaudit.fit.evidence import Block, Loop, Mark, Role, Trace
from dpaudit.processes.plan import Script
from dpaudit.processes.supervisor import Outcome
from dpaudit.report.records import Location

MIB, GIB = 2**20, 2**30
LINE = Location("train.py", 7)


def judged(*traces, **options):
    request = Request(**options)
    running = tuple(trace.rank for trace in traces) if request.ranks else ()
    return driver._with_forecast(Outcome(Report()), list(traces), running, Script("train.py", ()), request).report


def weights(size):
    return Block(size, Role.WEIGHTS, 0)


def piling(size, marks):
    return [event for mark in marks for event in (mark, Block(size, Role.ACTIVATIONS, 0, location=LINE))]


def test_the_cards_that_would_do_hold_all_the_processes_on_a_gpu():
    report = judged(*(Trace(rank, events={0: [weights(8 * GIB)]}) for rank in range(3)), ranks=3)
    assert report.ok and "a100-40gb" in report.compared and "rtx-4090" not in report.compared
    assert "3 processes use it" in report.not_checked[0].reason


@pytest.mark.parametrize(
    "lengths, longest, verdict",
    [([10, 30, 20], False, "inconclusive"), ([90, 90, 20], True, "passed"), ([20, 20, 90], True, "inconclusive")],
)
def test_no_card_is_named_unless_the_longest_batch_was_measured(lengths, longest, verdict):
    loop = Loop(LINE, 100)
    shapes = {loop: [(4, length) for length in [*lengths, 10]]}
    report = judged(Trace(events={0: [weights(GIB)]}, batches=Counter({loop: 4}), input_shapes=shapes), longest=longest)
    assert report.verdict == verdict and ("it fits on" in report.compared) == report.ok


@pytest.mark.parametrize("memory", [None, 80 * GIB])
def test_a_leak_is_found_on_a_rank_that_needs_less_than_another(memory):
    leak = piling(16 * MIB, (Mark("other", step, "step end") for step in range(6)))
    traces = Trace(0, events={0: [weights(4 * GIB)]}), Trace(1, events={1: leak})
    findings = judged(*traces, ranks=2, memory=memory).findings
    assert [(finding.rule, finding.ranks) for finding in findings] == [("memory-growth", (1,))]


def test_a_loop_that_fills_the_card_is_no_pass_where_warnings_are_let_through():
    loop = Loop(LINE, 1000)
    events = piling(GIB, [Mark("evaluation", 0, "batch", loop)] * 3)
    report = judged(Trace(events={0: events}, batches=Counter({loop: 3})), memory=80 * GIB)
    assert [status_of(report, level) for level in ("warning", "error")] == [ExitStatus.FINDINGS, ExitStatus.UNUSABLE]


@pytest.mark.parametrize(
    "phase, steps, verdict",
    [("forward", 0, "unknown"), ("forward", 1, "fits"), ("evaluation", 0, "fits"), ("setup", 0, "unknown")],
)
def test_a_training_that_never_takes_a_step_is_not_said_to_fit(phase, steps, verdict):
    trace = Trace(events={0: [weights(GIB), Mark(phase, 0)]}, has_optimizer=True, steps=steps)
    assert judged(trace, memory=80 * GIB).memory[0].verdict == verdict


def test_made_up_values_that_decide_what_runs_or_how_much_is_repeated(fit):
    report = fit(
        """
        model = nn.Linear(2**12, 2**10).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        output = model(torch.ones(64, 2**12).cuda())
        durations = output[:, 0].round().long()
        assert len(output.repeat_interleave(durations, 0, output_size=500)) == 500
        if output.repeat_interleave(durations, 0).sum() < -1:
            output.mean().backward(), optimizer.step()
        """,
        card="t4",
    )
    repeats, steps = report.undecided
    assert "repeat_interleave" in repeats.what and "train.py:12" in repeats.reason and "took no step" in steps.reason


def test_a_model_that_returns_its_loss_fits_under_data_parallel(fit):
    report = fit(
        """
        class Model(nn.Linear):
            def forward(self, x):
                output = super().forward(x)
                return {"loss": output.mean(), "penalty": output.square().mean().unsqueeze(0), "logits": output}

        model = nn.DataParallel(Model(64, 2**16)).cuda()
        for size in (64, 64, 3):
            losses = model(torch.ones(size, 64))
            (losses["loss"].mean() + losses["penalty"].mean()).backward()
        """,
        gpus=2,
        card="t4",
    )
    assert report.ok and any("output['loss']" in skip.what for skip in report.not_checked)


@pytest.mark.parametrize(
    "accepts, gpus, fixed, largest, words",
    [
        (lambda value: value % 4 == 0, 1, 0, 568, "only multiples of 8 were tried"),
        (lambda value: value % 3 == 0, 3, 0, 552, "only multiples of 24 were tried"),
        (lambda value: value <= 256, 1, 0, 256, "the script fails with 264"),
        (lambda value: value > 1, 1, 100 * GIB, None, "no value is known to fit; with 2, does not fit"),
    ],
)
def test_the_search_goes_round_values_that_the_script_refuses(monkeypatch, accepts, gpus, fixed, largest, words):
    def forecast_script(script, request, **options):
        if not accepts(value := int(script.arguments[0])):
            return Outcome(Report(), failed=True)
        return Outcome(judged(Trace(events={0: [weights(fixed + value * 128 * MIB)]}), memory=request.memory))

    monkeypatch.setattr(search, "forecast_script", forecast_script)
    outcome = search.largest_that_fits(Script("train.py", ("{}",)), Request(gpus, memory=78 * GIB), lambda *run: None)
    assert outcome.report.largest_value == largest and not outcome.failed
    assert words in " ".join([outcome.report.compared, *map(str, outcome.report.not_checked)])


def test_the_search_ends_once_the_batch_holds_the_whole_dataset(monkeypatch):
    def forecast_script(script, request, **options):
        samples = min(int(script.arguments[0]), 500)
        return Outcome(judged(Trace(events={0: [weights(samples * 16 * MIB)]}), memory=request.memory))

    monkeypatch.setattr(search, "forecast_script", forecast_script)
    tried = []
    outcome = search.largest_that_fits(
        Script("train.py", ("{}",)), Request(memory=78 * GIB), lambda value, _: tried.append(value)
    )
    assert len(tried) == 4 and "found no limit" in outcome.report.not_checked[-1].reason


EPOCHS = """
    import copy

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.ones(16) for _ in range(10**6))

    model = nn.Linear(16, 2**16).cuda()
    optimizer, snapshots, kept = torch.optim.SGD(model.parameters(), 0.1), [], []
    for epoch in range(300):
        for (x,) in DataLoader(TensorDataset(torch.ones(6400, 16)), 64):
            output = model(x.cuda())
            output.mean().backward(), optimizer.step()
        best = copy.deepcopy(model.state_dict())
        if epoch % 100 == 99:
            with torch.no_grad():
                outputs = [model(x.cuda()) for (x,) in DataLoader(TensorDataset(torch.ones(640, 16)), 64)]
        if sys.argv[1] == "kept":
            snapshots.append(model.weight.detach().clone())
    with torch.no_grad():
        for x in DataLoader(Stream(), 64):
            output = model(x.cuda())
            kept.append(output + 1 if sys.argv[1] == "kept" else None)
"""


def test_what_piles_up_over_skipped_epochs_or_over_a_stream_leaves_the_verdict_open(fit):
    assert fit(EPOCHS, "replaced", card="h100").ok
    report = fit(EPOCHS, "kept", card="h100")
    assert sorted(skip.reason.partition(",")[0] for skip in report.undecided) == [
        "they grow by 16 MiB with every batch",
        "they grow by 4 MiB with every epoch",
    ]
