"""Random sequences of file operations against the real file system, and random secrets."""

import json
import os
import random
import string
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.report import wording
from dpaudit.report.redaction import redact
from tests.isolation import operations
from tests.isolation.conftest import isolated, snapshot

PATHS = [
    *operations.FILES,
    *operations.LINKS,
    "runs",
    "runs/deep",
    "empty",
    "new",
    "new/a",
    "linked/best.pt",
    "linked/b",
]
STATEMENTS = [
    "open({0!r}, 'w').write('w')",
    "open({0!r}, 'a').write('a')",
    "open({0!r}).read()",
    "os.remove({0!r})",
    "os.mkdir({0!r})",
    "os.rmdir({0!r})",
    "shutil.rmtree({0!r})",
    "sorted(os.listdir({0!r}))",
    "os.replace({0!r}, {1!r})",
    "os.symlink({0!r}, {1!r})",
    "shutil.copyfile({0!r}, {1!r})",
]
PROGRAM = """
import json, os, shutil, sys
sys.path.append(sys.argv[1])
from operations import files_seen
for number, statements in enumerate(json.loads(sys.argv[2])):
    os.chdir(folder := os.path.join(sys.argv[3], str(number)))
    results = []
    for statement in statements:
        try:
            results.append(eval(statement))
        except OSError:
            results.append("failed")
    print(json.dumps([statements, results, files_seen(folder)], sort_keys=True))
"""


def test_random_operations_give_what_they_give_without_isolation(barrier, tmp_path):
    draw = random.Random(0)
    sequences = [[draw.choice(STATEMENTS).format(*draw.sample(PATHS, 2)) for _ in range(10)] for _ in range(60)]
    for root in ("plain", "isolated"):
        for number in range(len(sequences)):
            operations.prepare(tmp_path / root / str(number))
    before = snapshot(tmp_path / "isolated")
    command = [sys.executable, "-B", "-c", PROGRAM, os.path.dirname(operations.__file__), json.dumps(sequences)]
    expected = subprocess.check_output([*command, tmp_path / "plain"], text=True).splitlines()
    with isolated(*command, tmp_path / "isolated") as (run, process):
        assert process.returncode == 0, process.stderr
        for line, expected_line in zip(process.stdout.splitlines(), expected, strict=True):
            assert json.loads(line) == json.loads(expected_line), line
        assert not run.refusals()
    assert snapshot(tmp_path / "isolated") == before


@given(st.text(string.ascii_letters + string.digits + "-_/+", min_size=16, max_size=60), st.integers(0, 250))
def test_no_part_of_a_variables_value_survives_an_error_that_is_cut_short(text, offset):
    with mock.patch.dict(os.environ, {"DATABASE": (secret := f"Zq7{text}")}):
        assert "Zq7" not in wording.error(ValueError("." * offset + secret))


@pytest.mark.parametrize(
    "text, arguments, expected",
    [
        ("cannot reach https://me:hunter2@host/x", [], "cannot reach https://***@host/x"),
        ("Authorization: Bearer abcdefgh12345678abcd", [], "Authorization: Bearer ***"),
        ("login('hf_" + "aB3" * 11 + "')", [], "login('***')"),
        ("wandb.login(key='0123456789abcdef0123')", [], "wandb.login(key='***')"),
        ("no user with swordfish", ["--db-password", "swordfish"], "no user with ***"),
        ("bad swordfish", ["trainer.api_key=swordfish"], "bad ***"),
    ],
)
def test_what_looks_like_a_credential_is_hidden(text, arguments, expected):
    assert redact(text, arguments) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sorted(runs, key=lambda run: run.loss)",
        "KeyError: 'encoder.layers.0.self_attention'",
        'Missing key "transformer_blocks_0_attention_weight"',
        "tokenizer(text, pad_token='[PAD]') with bert-base-uncased",
        "the metric accuracy of DistributedDataParallel",
        f"cannot open {sys.executable}",
    ],
)
def test_ordinary_text_stays(text):
    arguments = ["--tokenizer", "bert-base-uncased", "--metric-key", "accuracy"]
    with mock.patch.dict(os.environ, {"STRATEGY": "DistributedDataParallel", "PYTHON": sys.executable}):
        assert redact(text, arguments) == text


@pytest.mark.parametrize(
    "name, value, text, expected",
    [
        ("ALERTS", "https://chat.test/hooks/a1b2c3d4e5", "with url: /hooks/a1b2c3d4e5 (", "with url: $ALERTS ("),
        ("HUB_TOKEN", "letters-and-no-digit", "bad letters-and-no-digit", "bad $HUB_TOKEN"),
        ("UNUSED", "", "with url: /services/T01/B02/aBc9 (", "with url: /services/*** ("),
        ("UNUSED", "", "with url: /bot123:AAb-c/sendMessage", "with url: /bot***/sendMessage"),
    ],
)
def test_a_webhooks_path_and_a_token_of_plain_letters_are_hidden(name, value, text, expected, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(text) == expected
