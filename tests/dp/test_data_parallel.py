"""dpaudit.DataParallel, and the tried fixes that call it, on virtual GPUs and on a real one."""

import copy
import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpaudit
from dpaudit.core import trees
from dpaudit.core.paths import root
from dpaudit.virtual.gpus import VirtualGpus
from tests.dp.models import FAULTY_CASES, Classifier, Net, build_case, pasted_fix

MENDED_BY_AXES = [
    "anchors_returned_per_replica",
    "attention_across_samples",
    "batch_object_with_fields",
    "captions_in_batch_dict",
    "causal_mask_square_batch",
    "class_table_split",
    "decoded_tag_lists",
    "decoder_weight_as_argument",
    "edge_list_split",
    "gru_state_cut_by_layer",
    "image_list_cut_by_channel",
    "keyword_mask_reaches_one_replica",
    "label_strings_in_output",
    "learned_scale_returned",
    "nine_samples_four_replicas_flag",
    "one_element_target_drops_images",
    "per_sample_tensor_list",
    "region_crops_by_global_index",
    "seq_first_transformer_square",
    "similarity_blocks_stacked",
    "single_layer_state_drops_steps",
    "stacked_key_value_cache",
    "support_set_split",
    "targets_carry_global_image_index",
    "time_major_lstm",
    "userdict_encoding",
    "zero_init_gate_hides_time_split",
]


def test_exactly_these_cases_get_a_tried_fix():
    offered = [name for name in FAULTY_CASES if "(tried" in str(dpaudit.audit(**build_case(name, "faulty")))]
    assert offered == MENDED_BY_AXES


def outcome(model, args, kwargs):
    """The output's leaves, and the gradients of a loss that gives every element another weight."""
    output = model(*args, **kwargs)
    tensors = trees.tensors(output, root())
    losses = [
        (t * torch.arange(t.numel(), device=t.device).cos().view_as(t)).sum()
        for t in tensors.values()
        if t.requires_grad
    ]
    if losses:
        sum(losses).backward()
    gradients = [parameter.grad.cpu() for parameter in model.parameters() if losses and parameter.grad is not None]
    plain = [node for _, node in trees.walk(output, root()) if isinstance(node, str | int)]
    return {path: tensor.detach().cpu() for path, tensor in tensors.items()}, gradients, plain


@pytest.mark.parametrize("gpus", ["virtual", pytest.param("real", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MENDED_BY_AXES)
def test_the_pasted_fix_gives_the_one_device_outputs_and_gradients(name, gpus):
    case = build_case(name, "faulty")
    model, args, kwargs, count = case["model"], case["args"], case.get("kwargs", {}), case["replicas"]
    report = dpaudit.audit(**case)
    twin = copy.deepcopy(model).train()
    *expected, plain = outcome(model.train(), args, kwargs)
    with VirtualGpus(count) if gpus == "virtual" else torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fixed = pasted_fix(report, twin.cuda())
        fixed.device_ids = fixed.device_ids if gpus == "virtual" else [0] * count
        *actual, same_plain = outcome(fixed, args, kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert same_plain == plain


@given(st.integers(1, 9), st.integers(2, 5), st.integers(-3, 2), st.integers(0, 1))
def test_any_axes_give_torchs_chunks_and_the_whole_result(size, count, in_axis, out_axis):
    def forward(self, x, names, *, table, flag):
        rows = x.movedim(in_axis, 0).flatten(1) @ table
        return {"rows": rows.movedim(0, out_axis), "names": names, "sizes": x.new_tensor([len(names)]), "table": table}

    x, names, table = torch.randn(size, 2, 3).movedim(0, in_axis), [str(n) for n in range(size)], torch.randn(6, 4)
    expected = Net(forward)(x, names, table=table, flag=True)
    out_dims = {"rows": out_axis, "names": "items", "table": None}
    with VirtualGpus(count):
        model = dpaudit.DataParallel(Net(forward), in_dims=(in_axis, 0, {"table": None}), out_dims=out_dims)
        actual = model(x, names, table=table, flag=True)
    assert actual["sizes"].tolist() == [chunk.size(in_axis) for chunk in x.chunk(count, in_axis)]
    assert actual["names"] == names and torch.equal(actual["table"], table)
    torch.testing.assert_close(actual["rows"], expected["rows"])


def test_it_is_a_data_parallel_with_the_same_keys():
    model, x = dpaudit.DataParallel(Classifier(), in_dims=1), torch.randn(6, 10, 2)
    assert list(model.state_dict()) == list(nn.DataParallel(Classifier()).state_dict())
    assert isinstance(model, nn.DataParallel) and copy.deepcopy(model)(x).shape == (10, 10)
    report = dpaudit.audit(model, x, replicas=3)
    assert not report.findings and not report.not_checked, report
    assert (report.inputs[0].batch_dim, report.inputs[0].chunks) == (1, ((6, 4, 2), (6, 4, 2), (6, 2, 2)))
    assert dpaudit.assert_parallel_safe(model, x).ok


def test_wrong_axes_are_found_by_an_audit():
    report = dpaudit.audit(dpaudit.DataParallel(Classifier()), torch.randn(6, 10, 2), replicas=3)
    assert [finding.rule for finding in report.findings] == ["non-batch-split"], report
    report = dpaudit.audit(dpaudit.DataParallel(Classifier(), in_dims=1, out_dims=1), torch.randn(6, 10, 2))
    assert [finding.rule for finding in report.findings] == ["unexpected-concat"], report


@pytest.mark.parametrize("gpus", ["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def test_the_callers_autocast_dtype_is_kept(gpus):
    with VirtualGpus(2) if gpus == "virtual" else nullcontext(), torch.autocast("cuda", dtype=torch.bfloat16):
        model = dpaudit.DataParallel(nn.Linear(2, 2).cuda(), [0, int(gpus == "virtual")])
        assert model(torch.randn(4, 2)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "forward, options, words",
    [
        (lambda self, x, y: x, {}, r"args\[0\] has 4 and args\[1\] has 3"),
        (lambda self, x, y: x, dict(in_dims=1), r"args\[1\] the axis 1"),
        (lambda self, x, y: x, dict(in_dims=(0, "items")), "not a list"),
        (lambda self, x, y: x, dict(in_dims=(0, None), out_dims=(0, 0)), "2 entries for output"),
        (lambda self, x, y: x, dict(in_dims=(0, None), out_dims=2), "cannot be joined along axis 2"),
        (lambda self, x, y: x.sum().item(), dict(in_dims=(0, None)), "float that differs"),
        (lambda self, x, y: x if x[0, 0] else None, dict(in_dims=(0, None)), "disagree on output"),
    ],
)
def test_refusals_name_the_place(forward, options, words):
    with VirtualGpus(2), pytest.raises(ValueError, match=words):
        dpaudit.DataParallel(Net(forward), **options)(torch.arange(8.0).view(4, 2), torch.ones(3))


def test_a_wrapper_pickled_by_the_first_release_loads_and_is_saved_under_its_public_name():
    net = pickle.loads(Path(__file__).with_name("saved_wrapper_v1.pickle").read_bytes())
    assert type(net) is dpaudit.DataParallel and (net.in_dims, net.out_dims) == (1, (0, None))
    assert b"cdpaudit\nDataParallel\n" in pickle.dumps(net, 0)


@pytest.mark.parametrize("make", [np.float32, np.int64, lambda number: {number}])
def test_a_value_that_differs_between_replicas_is_not_dropped(make):
    model = dpaudit.DataParallel(nn.Identity())
    assert model.gather([make(1), make(1)], "cpu") == make(1)
    with pytest.raises(ValueError, match="differs between replicas"):
        model.gather([make(1), make(2)], "cpu")
