"""The same script gets the same verdict, whatever things are called in it and however its path is spelled."""

import ast
import os
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dpaudit.core import frames
from tests.compare import warm
from tests.compare.conftest import loud

SCRIPT = """
import argparse, os, sys, tempfile
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def worker(local_rank, num_gpus, args):
    if "RANK" not in os.environ:
        os.environ.update(RANK=str(local_rank), WORLD_SIZE=str(num_gpus))
        dist.init_process_group("gloo", "file://" + tempfile.gettempdir() + "/store", None, num_gpus, local_rank)
    else:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    train_set, val_set = (TensorDataset(torch.randn(16, 2, 3), torch.randn(16, 1)) for _ in range(2))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, targets in DataLoader(train_set, args.batch_size, sampler=DistributedSampler(train_set)):
        inputs = inputs.view(args.batch_size, 6) if "view" in sys.argv else inputs.flatten(1)
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        (loss / dist.get_world_size() if "factor" in sys.argv else loss).backward()
        optimizer.step()
    with torch.no_grad():
        val_loader = DataLoader(val_set, 4, sampler=DistributedSampler(val_set))
        val_error = sum((model(inputs.flatten(1)) - targets).abs().sum() for inputs, targets in val_loader)
    if "metric" not in sys.argv:
        dist.all_reduce(val_error)
    print("val_error", val_error.item() / 16)

parser = argparse.ArgumentParser()
parser.add_argument("--batch_size", type=int, default=4)
args = parser.parse_known_args()[0]
if "spawn" in sys.argv:
    torch.multiprocessing.start_processes(worker, (2, args), 2, start_method="fork")
else:
    worker(0, 0, args)
"""
# What the script defines, and its option; `val_error` is also the metric's label.
NAMES = sorted(
    {"worker", "batch_size"}
    | {node.arg for node in ast.walk(ast.parse(SCRIPT)) if isinstance(node, ast.arg)}
    | {node.id for node in ast.walk(ast.parse(SCRIPT)) if type(node) is ast.Name and type(node.ctx) is ast.Store}
)
UNUSED_LINES = ["", "unused = set()", "world_size = batch = 2", "import decimal; accuracy = 0.5"]
SPELLINGS = ["train.py", "./train.py", "../{folder}/train.py", "{absolute}/./train.py"]
EXAMPLES = int(os.environ.get("DPAUDIT_EXAMPLES", "1"))


@pytest.mark.parametrize(
    "words, rules",
    [("view", []), ("view factor", ["gradient-mismatch"]), ("spawn", []), ("metric", ["metric-mismatch"])],
)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_names_paths_and_unused_lines_leave_the_verdict(words, rules, chance):
    new_names = {
        name: "".join(chance.choices("jkqxz", k=3)) + "jkqxzvwy"[i % 8] * (1 + i // 8) for i, name in enumerate(NAMES)
    }
    source = re.sub(r"\w+", lambda word: new_names.get(word[0], word[0]), SCRIPT)
    Path("train.py").write_text(chance.choice(UNUSED_LINES) + source)
    path = chance.choice(SPELLINGS).format(folder=Path.cwd().name, absolute=Path.cwd())
    report, _ = warm.compare(path, *words.split(), ranks=None if "spawn" in words else 2)
    assert [finding.rule for finding in loud(report)] == rules and not report.undecided, report


def test_an_unseeded_script_repeats_until_the_seed_is_changed():
    Path("train.py").write_text(SCRIPT.replace("torch.manual_seed(0)", "pass"))
    first, again, other = (warm.compare("train.py", ranks=2, **seed)[0] for seed in ({}, {"seed": 0}, {"seed": 7}))
    assert first.steps == again.steps != other.steps
    assert "seed 7" in str(other)


def test_a_line_is_the_same_however_python_was_given_the_path():
    first, second = (compile("", path, "exec") for path in ("/project/./train.py", "/project/other/../train.py"))
    assert frames.location((first, 1)) == frames.location((second, 1))
