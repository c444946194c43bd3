import copy
import gc
import io
import logging
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpaudit
from dpaudit.core.naming import MOST_NAMESAKES
from dpaudit.dp.live import monitor
from tests.dp.models import Classifier, Net, build_case, loud


@pytest.fixture(autouse=True)
def taps_are_removed():
    yield
    gc.collect()


@pytest.fixture
def comparisons():
    with mock.patch.object(monitor, "audit_call", wraps=monitor.audit_call) as spy:
        yield spy


@pytest.fixture
def three_gpus():
    """Virtual GPUs alone, so that only wrap audits."""
    from dpaudit.virtual.gpus import VirtualGpus

    with VirtualGpus(3):
        yield


def recording(model, **options):
    return dpaudit.wrap(model, on_finding="record", **options)


def test_warns_once_at_the_callers_line():
    model = dpaudit.wrap(Classifier(), replicas=3)
    with pytest.warns(dpaudit.AuditWarning, match="non-batch-split") as caught:
        outputs = [model(torch.randn(6, 10, 2)) for _ in range(3)]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert outputs[0].shape == (10, 10) and dpaudit.get_report(model).calls[0].count == 3


def test_raise_respects_fail_on():
    with pytest.raises(dpaudit.AuditError, match="non-batch-split"):
        dpaudit.wrap(Classifier(), on_finding="raise")(torch.randn(6, 10, 2))
    with pytest.warns(dpaudit.AuditWarning):
        dpaudit.wrap(nn.BatchNorm1d(2), on_finding="raise", fail_on="error")(torch.randn(6, 2))


def test_training_is_bit_identical():
    def train(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(Classifier(True, dropout=0.5), nn.BatchNorm1d(10)))
        optimizer = torch.optim.Adam(model.parameters())
        for size in (8, 8, 5, 8):
            optimizer.zero_grad()
            checkpoint(model, torch.randn(size, 4, 2), use_reentrant=False).square().mean().backward()
            optimizer.step()
        return [value.tolist() for value in (*model.state_dict().values(), torch.rand(1))]

    assert train(recording) == train(lambda model: model)


@pytest.mark.parametrize("build", [Classifier, lambda: nn.DataParallel(Classifier()), lambda: nn.LSTM(2, 2)])
def test_the_model_is_unchanged_and_its_copies_are_unaudited(build):
    model = build()
    before = type(model), list(vars(model)), list(model.state_dict())
    assert recording(recording(model)) is model
    model(torch.randn(6, 4, 2))
    assert (type(model), list(vars(model)), list(model.state_dict())) == before
    assert b"dpaudit" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="not wrapped"):
        dpaudit.get_report(copy.deepcopy(model))
    torch.save(model, io.BytesIO())


def test_unwrap_and_garbage_collection_restore_the_class():
    class Own(nn.Linear):
        pass

    model = recording(Own(2, 2))
    assert dpaudit.unwrap(dpaudit.unwrap(model)) is model and "__call__" not in vars(Own)
    recording(model)(torch.randn(4, 2))
    del model
    gc.collect()
    assert "__call__" not in vars(Own)


def test_wrapping_again_keeps_the_report():
    model = recording(Classifier())
    model(torch.randn(6, 10, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dpaudit.wrap(model)(torch.randn(6, 10, 2))
    assert dpaudit.get_report(model).calls[0].count == 2


def test_only_a_new_kind_of_call_is_compared(comparisons):
    model = recording(Classifier(batch_first=True), replicas=4)
    for length in range(1, 200):
        model(torch.randn(8, length, 2))
    assert comparisons.call_count == 1
    for size in (7, 7, 4, 8):
        model(torch.randn(size, 3, 2))
    model.eval()(torch.randn(8, 3, 2))
    report = dpaudit.get_report(model)
    assert comparisons.call_count == 4
    assert sum(call.count for call in report.calls) == 204 and len(report.calls) < 40


def test_comparisons_are_bounded(comparisons):
    model = recording(Net(lambda self, x: x))
    for axes in range(1, 21):
        model(torch.randn(4, *[1] * axes))
    assert comparisons.call_count == monitor.MAX_COMPARISONS
    assert "only shapes" in dpaudit.get_report(model).not_checked[0].reason


def test_a_fault_of_the_last_batch_is_found_there():
    given = build_case("bare_squeeze_in_tail_chunk", "faulty")
    model = recording(given["model"], replicas=3)
    model(torch.randn(9, 2, 5, 5))
    assert dpaudit.get_report(model).ok
    model(*given["args"])
    assert loud(dpaudit.get_report(model)) == ["squeezed-batch"]


@pytest.mark.parametrize(
    "name, rule",
    [
        ("time_major_lstm", "non-batch-split"),
        ("one_element_target_drops_images", "dropped-samples"),
        ("nine_samples_four_replicas_flag", "empty-replica"),
        ("loss_inside_forward", "scalar-gather"),
        ("python_number_in_output", "ungatherable-output"),
    ],
)
def test_shape_checks_alone(name, rule, comparisons):
    for variant, expected in (("faulty", [rule]), ("mended", [])):
        given = build_case(name, variant)
        model = recording(given["model"], replicas=given["replicas"], deep=False)
        model(*given["args"], **given.get("kwargs", {}))
        assert loud(dpaudit.get_report(model)) == expected
    assert not comparisons.called


def test_a_failure_of_the_auditor_does_not_stop_training(comparisons, auditor_errors):
    comparisons.side_effect = ZeroDivisionError("a bug")
    model = dpaudit.wrap(nn.Linear(2, 3))
    assert model(torch.randn(4, 2)).shape == (4, 3)
    report = dpaudit.get_report(model)
    assert report.verdict == "inconclusive" and "ZeroDivisionError: a bug" in report.not_checked[0].reason
    assert "Traceback" in auditor_errors()


def test_calls_are_logged(caplog):
    model = recording(nn.Linear(2, 3))
    with caplog.at_level(logging.DEBUG, "dpaudit"):
        model(torch.randn(4, 2))
        model(torch.randn(4, 2))
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG"]
    assert all("2 x (2, 2)" in record.getMessage() for record in caplog.records)


def test_wrapped_inside_a_data_parallel_is_audited_once(three_gpus, comparisons):
    inner = recording(Classifier())
    outer = nn.DataParallel(inner).cuda()
    assert outer(torch.randn(6, 10, 2)).shape == (30, 10)
    inner(torch.randn(6, 1, 2).cuda())
    (call,) = dpaudit.get_report(inner).calls
    assert (call.count, call.replicas, call.runner, comparisons.call_count) == (1, 3, "virtual", 1)
    assert dpaudit.get_report(outer) == dpaudit.get_report(inner)


def test_the_real_exception_comes_with_the_diagnosis(three_gpus):
    given = build_case("state_built_from_first_parameter", "faulty")
    model = dpaudit.wrap(nn.DataParallel(given["model"]).cuda(), on_finding="raise")
    with pytest.raises(StopIteration) as raised:
        model(*given["args"])
    assert "replica-parameters" in raised.value.__notes__[0]


@pytest.mark.parametrize("deep", [True, False])
def test_a_known_kind_of_call_that_goes_wrong_through_its_data(three_gpus, deep):
    given = build_case("none_from_first_replica", "faulty")
    model, (x, positive) = recording(nn.DataParallel(given["model"]).cuda(), deep=deep), given["args"]
    model(x, torch.ones_like(positive))
    assert dpaudit.get_report(model).ok
    model(x, positive)
    assert loud(dpaudit.get_report(model)) == ["ragged-gather"]


def test_a_wrapped_model_can_be_compiled():
    model, x = recording(nn.Sequential(nn.Linear(2, 3))), torch.randn(4, 2)
    assert torch.equal(torch.compile(model, backend="eager")(x), model(x))


@pytest.mark.parametrize("options", [dict(on_finding="print"), dict(replicas=0), dict(ignore="nope")])
def test_bad_options_leave_the_model_unwrapped(options):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError):
        dpaudit.wrap(model, **options)
    with pytest.raises(ValueError, match="not wrapped"):
        dpaudit.get_report(model)


def test_models_that_a_loop_makes_do_not_swell_the_report():
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        for _ in range(MOST_NAMESAKES + 5):
            nn.DataParallel(nn.Softmax(0))(torch.randn(4, 2))
    assert len(watcher.report.findings) == MOST_NAMESAKES + 1


def test_models_are_named_by_the_users_class_or_variable():
    def step(model):
        model(torch.randn(4, 2))

    compiled = torch.compile(Net(lambda self, x: x), backend="eager")
    with dpaudit.watch(gpus=2, on_finding="record") as watcher:
        generator, critic = (nn.DataParallel(nn.Sequential(nn.Tanh())) for _ in range(2))
        step(generator), step(critic), step(nn.DataParallel(compiled))
    assert [call.model for call in watcher.report.calls] == ["generator", "critic", "Net"]


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__


class ItsOwnAttributes(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


@pytest.mark.parametrize("dict_class", [KeysAsAttributes, ItsOwnAttributes])
@pytest.mark.parametrize("parallel", [nn.DataParallel, dpaudit.DataParallel])
def test_a_config_and_a_batch_whose_keys_read_as_attributes(dict_class, parallel, three_gpus):
    net = Net(
        lambda self, batch: self.head(batch.x) * self.config.scale, head=nn.Linear(3, 2), config=dict_class(scale=2)
    )
    model = recording(parallel(net.cuda()))
    assert model(dict_class(x=torch.randn(6, 3).cuda())).shape == (6, 2)
    report = dpaudit.get_report(model)
    assert report.ok and not report.not_checked


def test_a_wrong_axis_is_named_and_not_called_a_failure_of_dpaudit():
    model = recording(nn.Linear(3, 2), batch_dims=5)
    model(torch.randn(4, 3))
    reasons = {skip.reason for skip in dpaudit.get_report(model).undecided}
    assert reasons == {"batch_dims gives args[0] the axis 5, but its shape is (4, 3)"}


def test_an_option_that_equals_its_default_replaces_the_earlier_ones():
    model = recording(Net(lambda self, x: x - x.mean(0)), deep=False)
    dpaudit.wrap(model)(torch.randn(4, 3))
    assert dpaudit.get_report(model).ok
    with pytest.warns(dpaudit.AuditWarning, match="cross-sample-op"):
        dpaudit.wrap(model, deep=True)(torch.randn(4, 3))
