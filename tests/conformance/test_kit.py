"""The kit tells each kind of fault from the others, and hides none."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import typer
from typer.testing import CliRunner

import clika_core as clika
from clika_core import conformance
from clika_core._cli.conformance import conformance as command
from clika_core.conformance import Outcome, Result, Settings
from clika_core.conformance._cases import EDITION, Case
from clika_core.conformance._comparison import Mismatch, Tolerance, compare
from clika_core.conformance._gaps import KnownGaps
from clika_core.conformance._suites import collect, field

FAULTY = {"device": "fake", "plugins": ["support.faulty_backend"], "jit": False}
X = np.array([-1.5, 2.25], np.float32)


def write_case(folder, op_type, expected):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    (folder / "test_data_set_0").mkdir(parents=True)
    model = onnx.parser.parse_model(f"{header} g (float[2] x) => (float[2] y) {{ y = {op_type}(x) }}")
    onnx.save(model, folder / "model.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(X), folder / "test_data_set_0/input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(expected), folder / "test_data_set_0/output_0.pb")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """One run over a folder of cases, of which each meets another fault."""
    root = tmp_path_factory.mktemp("kit") / "cases"
    for op_type in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Tan"):
        write_case(root / op_type, op_type, getattr(np, op_type.lower())(X))
    for name in ("Neg", "listed", "broken", "loose", "strict"):
        write_case(root / name, "Neg", -X * np.float32(1.01 if name in ("loose", "strict") else 1))
    (root / "loose/data.json").write_text('{"rtol": 0.1}')
    (root / "broken/model.onnx").write_bytes(b"not a model")
    gaps = root.with_name("gaps.toml")
    gaps.write_text('[[gap]]\nreason = "not yet"\ncases = ["*/Exp", "*/l*", "*/Abs"]\nexcept = ["*/loose"]')
    totals = []
    report = conformance.run(
        Settings(**FAULTY), folders=[root], known_gaps=gaps, progress=lambda result, total: totals.append(total)
    )
    assert totals == [11] * 11
    return report


@pytest.mark.parametrize(
    ("name", "outcome", "message"),
    [
        ("Abs", "wrong", "1 of 2 elements differ; at [1] expected 2.25, found -2.25"),
        ("Ceil", "wrong", "must be float32[2], but is float32[1, 2]"),
        ("Floor", "wrong", "must be float32[2], but is float64[2]"),
        ("strict", "wrong", "2 of 2 elements differ"),
        ("Cos", "crashed", "the process died: Killed"),
        ("Tan", "crashed", "the launch failed"),
        ("broken", "crashed", "DecodeError"),
        ("Exp", "unsupported", "Exp (no kernel"),
        ("Neg", "passed", ""),
        ("loose", "passed", ""),
    ],
)
def test_each_fault_has_its_outcome(faults, name, outcome, message):
    (result,) = (result for result in faults.results if result.name == f"folder/cases/{name}")
    assert result.outcome == outcome
    assert message in result.message


def test_surprises_are_all_that_the_known_gaps_do_not_foresee(faults):
    surprises = {result.name.split("/")[-1]: result.surprise for result in faults.surprises}
    assert surprises.keys() == {"Abs", "Ceil", "Cos", "Floor", "Tan", "broken", "strict", "listed"}
    assert surprises["listed"] == "passed, but is listed as unsupported (not yet)"
    assert surprises["Abs"].startswith("wrong, but is listed as unsupported")


def test_every_case_is_in_the_denominator(faults):
    counts = {"passed": 3, "wrong": 4, "unsupported": 1, "crashed": 3}
    assert faults.counts() == {"folder": counts} == json.loads(faults.to_json())["counts"]
    assert str(faults).splitlines()[1].split() == ["folder", "11", "3", "4", "1", "3", "27.27%"]
    (suite,) = ElementTree.fromstring(faults.to_junit())
    assert suite.attrib == {"name": "folder", "tests": "11", "failures": "8", "skipped": "1"}


def test_the_drafted_gaps_cover_exactly_what_failed(faults, tmp_path):
    (tmp_path / "draft.toml").write_text(faults.to_known_gaps())
    gaps = KnownGaps(tmp_path / "draft.toml", Settings())
    for result in faults.results:
        assert getattr(gaps.of(result.name), "outcome", Outcome.PASSED) is result.outcome
    assert gaps.of("folder/cases/Exp").reason == "not yet"


def test_a_gap_may_hold_under_some_settings_only(tmp_path):
    (tmp_path / "gaps.toml").write_text('[[gap]]\nreason = "r"\ncases = ["a"]\nwhen = {optimize = false}')
    assert KnownGaps(tmp_path / "gaps.toml", Settings(optimize=False)).of("a")
    assert not KnownGaps(tmp_path / "gaps.toml", Settings()).of("a")


@pytest.mark.parametrize(
    ("text", "accepted"),
    [
        ("", {"passed", "unsupported"}),
        ('[[gap]]\nreason = "r"\ncases = ["*"]', {"passed", "unsupported"}),
        ('[[gap]]\nreason = "r"\ncases = ["*"]\noutcome = "wrong"', {"passed", "unsupported", "wrong"}),
        ("edition = 2", {"passed"}),
        ('edition = 2\n[[gap]]\nreason = "r"\ncases = ["*"]', {"unsupported"}),
    ],
)
def test_a_case_newer_than_the_list_fails_only_if_wrong_or_crashed(tmp_path, text, accepted):
    (tmp_path / "gaps.toml").write_text(text)
    gaps, case = KnownGaps(tmp_path / "gaps.toml", Settings()), Case("field/new", print, edition=2)
    results = [Result(name=case.name, outcome=outcome, gap=gaps.excuse(case, outcome)) for outcome in Outcome]
    assert {result.outcome for result in results if not result.surprise} == accepted


def test_the_lists_that_clika_ships_are_of_the_present_edition():
    lists = list(Path(__file__).parents[2].glob("backends/*/*/known_gaps.toml"))
    assert [tomllib.loads(path.read_text())["edition"] for path in lists] == [EDITION] * 3
    assert max(case.edition for case in collect(["contract", "field", "stress"], [], [])) == EDITION


def test_a_hang_costs_one_case(tmp_path):
    write_case(tmp_path / "a", "Sin", np.sin(X))
    (result,) = conformance.run(Settings(**FAULTY, timeout=1), folders=[tmp_path]).results
    assert (result.outcome, result.message) == ("crashed", "no answer within 1 s")


def test_with_fallback_a_kernel_that_writes_its_input_is_wrong(tmp_path):
    write_case(tmp_path / "a", "Sign", np.sign(X))
    write_case(tmp_path / "b", "Exp", np.exp(X))
    sign, exp = conformance.run(Settings(**FAULTY, cpu_fallback=True), folders=[tmp_path]).results
    assert (sign.outcome, exp.outcome) == ("wrong", "passed")
    assert "input 'x', which must not change" in sign.message


@pytest.mark.parametrize(
    ("device", "broken"),
    [("fake:0", []), ("fake:1", ["device_buffers_are_filled_between_their_guards", "bad_buffers_are_refused"])],
)
def test_the_contract_finds_a_careless_device(device, broken):
    report = conformance.run(Settings(**FAULTY | {"device": device}), suites=["contract"])
    assert [result.name.removeprefix("contract/") for result in report.surprises] == broken


def test_the_command_writes_its_reports_and_fails_on_a_surprise(tmp_path):
    app = typer.Typer()
    app.command()(command)
    files = [f"--{kind}={tmp_path / kind}" for kind in ("json", "junit", "table", "write-gaps")]
    arguments = ["--device=fake", "--plugin=support.faulty_backend", "-k/neg_ex", "-k/mul_bcast", "-k/bernoulli_se"]
    result = CliRunner().invoke(app, [*arguments, *files])
    assert result.exit_code == 1
    table = (tmp_path / "table").read_text()
    assert "| Mul | 1/1 |  | 1/1 |" in table
    assert "| Bernoulli | **0/1** | **0/1** |  |" in table
    assert CliRunner().invoke(app, [*arguments, f"--known-gaps={tmp_path / 'write-gaps'}"]).exit_code == 0


def test_draws_are_checked_for_their_distribution():
    (result,) = conformance.run(Settings(**FAULTY), suites=["node"], only=["node/bernoulli"]).results[:1]
    assert result.outcome == "wrong"
    assert "the share of ones" in result.message


def test_the_pytest_plugin_fails_on_surprises_only(tmp_path):
    for name, op_type in (("good", "Neg"), ("bad", "Abs"), ("gap", "Exp")):
        write_case(tmp_path / "cases" / name, op_type, -X if name == "good" else np.abs(X))
    (tmp_path / "gaps.toml").write_text('[[gap]]\nreason = "not yet"\ncases = ["*/gap"]')
    (tmp_path / "test_it.py").write_text(
        "from clika_core.conformance import Settings\n"
        "from clika_core.conformance.pytest_plugin import for_each_case\n"
        "pytest_plugins = ['clika_core.conformance.pytest_plugin']\n"
        f"@for_each_case(Settings(**{FAULTY}), folders='cases', known_gaps='gaps.toml')\n"
        "def test_it(check_case): check_case()"
    )
    arguments = [sys.executable, "-m", "pytest", "-q", "-Werror", f"-opythonpath={Path(__file__).parents[1]}"]
    output = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 1 xfailed" in output


def test_onnx_own_folders_are_read():
    """They hold sequences and strings."""
    folder = Path(onnx.__file__).parent / "backend/test/data/simple"
    report = conformance.run(Settings(jit=False), folders=[folder], only=["sequence_model", "strnorm"])
    assert len(report.results) > 10
    assert report.surprises == []


def test_constant_cases_feed_only_their_first_input():
    case = collect(["constant"], [], ["/gemm_all_attributes"])[0]
    assert [tensor.name for tensor in case.check.model.graph.initializer] == ["b", "c"]
    assert [value.name for value in case.check.model.graph.input] == [*case.check.data_sets[0].inputs] == ["a"]


def test_field_cases_are_valid_onnx():
    """The second edition's are about files that bend the rules."""
    cases = [case for case in collect(["field"], [], []) if case.edition == 1]
    assert len(cases) == 24
    for case in cases:
        onnx.checker.check_model(case.check.model, full_check=True)


@pytest.mark.parametrize("name", field.VARIANTS_BUILDERS)
def test_onnxruntime_agrees_with_the_formulas(name):
    for label, check in field.variants_of(name):
        session = onnxruntime.InferenceSession(check.model.SerializeToString())
        for data in check.data_sets:
            compare(label, session.run(None, data.inputs), data.outputs, check.tolerance)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (np.array([2**53]), np.array([2**53 + 1])),
        (np.array([0.0]), np.array([np.nan])),
        (np.array([np.inf]), np.array([-np.inf])),
        (np.array([1.125], ml_dtypes.float8_e4m3fn), np.array([1], ml_dtypes.float8_e4m3fn)),
        (np.array(["a"], object), np.array(["b"], object)),
        (np.float32(1), np.array(1, np.float32)),
        ([X], [X, X]),
        ([X], X),
        (X, None),
        ({"a": 1.0}, {"b": np.array(1.0)}),
    ],
)
def test_comparison_is_strict(found, expected):
    compare("same", expected, expected)
    with pytest.raises(Mismatch):
        compare("other", found, expected, Tolerance(1e-3, 1e-7))


@pytest.mark.parametrize(
    "text",
    [
        "not toml",
        "[[gaps]]",
        'edition = "2"',
        '[[gap]]\ncases = ["a"]',
        '[[gap]]\nreason = "r"\ncases = "a"',
        '[[gap]]\nreason = "r"\ncases = ["a"]\noutcome = "bad"',
        '[[gap]]\nreason = "r"\ncases = ["a"]\nexpect = ["b"]',
        '[[gap]]\nreason = "r"\ncases = ["a"]\nwhen = {optimise = false}',
    ],
)
def test_a_malformed_list_of_gaps_is_refused(tmp_path, text):
    (tmp_path / "gaps.toml").write_text(text)
    with pytest.raises(clika.ClikaError, match=r"gaps\.toml is not a list of known gaps"):
        KnownGaps(tmp_path / "gaps.toml", Settings())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conformance.run(Settings(device="nothing")), "no backend 'nothing'"),
        (lambda: collect(["nodes"], [], []), "no suite 'nodes'"),
        (lambda: collect(["field"], [], ["nothing"]), "no case has a name like 'nothing'"),
        (lambda: collect(None, ["no/such/folder"], []), "no model.onnx"),
    ],
)
def test_a_run_of_nothing_is_an_error_and_not_a_pass(call, message):
    with pytest.raises(clika.ClikaError, match=message) as caught:
        call()
    assert caught.value.code is clika.Status.NOT_FOUND
