import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpaudit.cli import notation, progress

MODELS = """
    import torch
    from torch import nn

    print("importing")

    class Net(nn.Module):
        def __init__(self, hidden=4, batch_first=False):
            super().__init__()
            self.lstm = nn.LSTM(2, hidden, batch_first=batch_first)

        def forward(self, x):
            return self.lstm(x)[1][0][-1]

    class Text(nn.Module):
        def __init__(self, words, act):
            super().__init__()
            self.table, self.act = nn.Embedding(words, 3), getattr(torch, act)

        def forward(self, ids, scale, *, mask):
            assert ids.min() >= 5 and ids.max() < 9 and mask.dtype == torch.bool
            return self.act(self.table(ids)) * mask[..., None] * scale[:, None, None]

    class Regressor(nn.Linear):
        def forward(self, x, target):
            prediction = super().forward(x)
            return {"loss": nn.functional.mse_loss(prediction, target), "prediction": prediction}

    def normalised():
        return nn.BatchNorm1d(4)

    def broken():
        return {}["key"]

    ready, number = nn.Linear(4, 4), 3
"""


@pytest.fixture
def check(command, write):
    write("nets.py", MODELS)
    yield lambda *words: command("check", *words)
    for name in ("nets", "project", "project.models", "project.parts"):
        sys.modules.pop(name, None)


def saved():
    return json.loads(Path("report.json").read_text())


def test_the_time_major_lstm(check):
    result = check("nets.py:Net", "--input", "6,10,2", "--replicas", "3", "--json", "report.json", "--html", "r.html")
    assert (result.returncode, result.stderr) == (1, "importing\n")
    assert "error[non-batch-split]" in result.stdout
    assert saved()["outputs"][0]["shape"] == [30, 4]
    assert "non-batch-split" in Path("r.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        ["nets.py:Net", "--arg", "7", "--arg", "batch_first=true"],
        ["nets.py:Net(7, batch_first=True)"],
        ["nets:Net(hidden=7)", "--arg", "batch_first=True"],
    ],
)
def test_constructor_arguments(check, words):
    assert check(*words, "--input", "6x10x2", "--json", "report.json").returncode == 0
    assert saved()["outputs"][0]["shape"] == [6, 7]


def test_several_named_and_integer_inputs(check):
    inputs = ["--input", "6,5:long:5:9", "--input", "6:float64", "--input", "mask=6,5:bool"]
    result = check("nets.py:Text", "--arg", "9", "--arg", "act=tanh", *inputs, "--json", "report.json")
    assert result.returncode == 0, result.stderr
    described = [(record["path"], record["dtype"]) for record in saved()["inputs"]]
    assert described == [("args[0]", "int64"), ("args[1]", "float64"), ("kwargs['mask']", "bool")]


@pytest.mark.parametrize(
    ("words", "status"),
    [([], 1), (["--eval"], 0), (["--fail-on", "error"], 0), (["--ignore", "per-replica-norm"], 0)],
)
def test_a_factory_and_the_options_that_decide_the_status(check, words, status):
    assert check("nets.py:normalised", "--input", "8,4", *words).returncode == status


def test_the_options_of_an_audit(check):
    result = check("nets.py:ready", "--input", "3,6,4", "--dim", "1", "--batch-dims", "1", "--layers", "--sweep")
    assert result.returncode == 0
    assert all(words in result.stdout for words in ("dim=1", "1 (declared)", "layers, for one chunk"))
    assert "dpaudit: " not in result.stderr


@pytest.mark.parametrize(
    ("words", "rules"),
    [([], ["scalar-gather"]), (["--reduce", "mean"], []), (["--reduce", "sum"], ["gradient-mismatch"])],
)
def test_a_model_that_returns_its_loss(check, words, rules):
    result = check("nets.py:Regressor(3, 1)", "--input", "8,3", "--input", "8,1", "--json", "report.json", *words)
    assert result.returncode == len(rules), result
    assert [finding["rule"] for finding in saved()["findings"]] == rules
    assert words or "--reduce mean" in saved()["findings"][0]["help"]
    assert "check.py" not in result.stdout


def test_a_sweep_tells_its_progress(check, monkeypatch):
    shown = []
    monkeypatch.setattr(progress.Progress, "swept", lambda self, done, total: shown.append((done, total)))
    check("nets.py:ready", "--input", "6,4", "--sweep")
    assert shown[-1][0] == shown[-1][1] > 1


def test_comparing_devices(check):
    assert check("nets.py:ready", "--input", "6,4", "--compare-devices", "--json", "report.json").returncode == 0
    assert saved()["calls"][0]["runner"] == "devices"


def test_a_file_in_a_package_keeps_its_relative_imports(check, write):
    write("src/project/__init__.py", "")
    write("src/project/parts.py", "from torch.nn import Linear")
    write("src/project/models.py", "from .parts import Linear")
    assert check("src/project/models.py:Linear(4, 2)", "--input", "6,4").returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nets.py --input 6,4", "name a file and a class"),
        ("absent.py:Net --input 6,4", "cannot open 'absent.py'"),
        ("absent:Net --input 6,4", "No module named 'absent'"),
        ("nets.py:Nett --input 6,4", "did you mean Net?"),
        ("nets.py:number --input 6,4", "number is of type int"),
        ("nets.py:Text --input 6,4", "constructor arguments go in --arg"),
        ("nets.py:broken --input 6,4", 'return {}["key"]'),
        ("nets.py:ready --input 6,4 --arg 1", "takes no constructor arguments"),
        ("nets.py:Net(open('ran','w')) --input 6,4", "must be Python literals"),
        ("nets.py:ready --input 6,5", "cannot be multiplied"),
        ("nets.py:ready --input 6,-4", "cannot read the shape"),
        ("nets.py:ready --input 6,4:float31", "unknown dtype 'float31'"),
        ("nets.py:ready --input 6,4:int64:0", "cannot read the range"),
        ("nets.py:ready --input 6,4:int8:999", "cannot make"),
        ("nets.py:ready --input x=6,4 --input x=6,4", "x is given twice"),
        ("nets.py:ready --input 6,4 --batch-dims first", "write one axis"),
        ("nets.py:ready --input 6,4 --save-repro out", "needs --compare-devices"),
        ("nets.py:ready --input 6,4 --compare-devices --dim 0", "takes no --dim"),
        ("nets.py:ready", "required: --input"),
    ],
)
def test_wrong_usage_names_its_cause(check, words, message):
    result = check(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@given(
    st.lists(st.integers(0, 999), min_size=1, max_size=5),
    st.sampled_from([",", ", ", "x", "X", " x ", "*", " ", "\N{MULTIPLICATION SIGN}"]),
    st.sampled_from(["{}", " {} ", "({})", "[{}]", "({},)", "torch.Size([{}])"]),
    st.sampled_from([None, "x", "input_ids"]),
)
def test_shapes_are_read_as_people_type_them(sizes, separator, brackets, name):
    text = (f"{name}=" if name else "") + brackets.format(separator.join(map(str, sizes))) + ":torch.Int64"
    assert notation.input_spec(text) == notation.InputSpec(name, tuple(sizes), "int64")


@given(st.text("0123456789,x=:()[]-. an'", max_size=12))
def test_any_text_is_read_or_refused_with_a_reason(text):
    for read in (notation.input_spec, notation.argument, notation.axes, notation.target):
        try:
            read(text)
        except ValueError as error:
            assert "cannot read" in str(error) or "Python literal" in str(error)


@pytest.mark.parametrize("words", ["Exits --input 8,4", "Net --input 0,4", "Net --input 8,4 --replicas 1"])
def test_what_could_not_be_audited_does_not_pass(command, write, words):
    source = """
        import sys
        from torch import nn

        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 2)

        class Exits(Net):
            def forward(self, x):
                sys.exit()
    """
    result = command("check", *f"{write('unaudited.py', source)}:{words}".split())
    assert result.returncode == 2 and ("inconclusive" in result.stdout or "nothing could be audited" in result.stderr)
