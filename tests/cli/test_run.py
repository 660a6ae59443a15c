"""`clika run`, and the input and output files of all commands."""

import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.fake_device import fake_device
from support.model_files import normal, write

A, B = normal(2, 3), normal(3, 2).T
DIFFERENCE = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { [sub] hidden = Sub(a, b)  y = Neg(hidden) }"


def save_pb(path, array, name=""):
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


@pytest.fixture
def files(cli):
    write(DIFFERENCE)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("fortran.npy", np.asfortranarray(A))
    np.save("big_endian.npy", A.astype(">f4"))
    np.save("lr=0.1.npy", A)
    np.savez("named.npz", b=B, a=A)
    np.savez("numbered.npz", A, B)
    np.savez("lone.npz", data=A)
    np.savez_compressed("compressed.npz", a=A, b=B)
    save_pb("b.pb", B, "b")
    save_pb("unnamed.pb", A)

    np.save("doubles.npy", A.astype(np.float64))
    np.save("row.npy", A[0])
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", a=np.array([{}], object))
    np.savez("strangers.npz", a=A, c=B)
    Path("pickle.npy").write_bytes(pickle.dumps(A))
    Path("short.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("short.npz").write_bytes(Path("named.npz").read_bytes()[:-40])
    Path("empty.pb").touch()
    with zipfile.ZipFile("checkpoint.npz", "w") as archive:
        archive.writestr("data.pkl", b"")


@pytest.mark.parametrize(
    "inputs",
    [
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b=b.npy a.npy",
        "fortran.npy b.npy",
        "big_endian.npy b.npy",
        "lr=0.1.npy b.npy",
        "a=lr=0.1.npy b.npy",
        "named.npz",
        "numbered.npz",
        "compressed.npz",
        "a=named.npz b.npy",
        "lone.npz b.npy",
        "b.pb unnamed.pb",
    ],
)
def test_reads_files_as_people_save_them(cli, files, inputs):
    cli("run", "model.onnx", "-o", "y.npy", *(f"--input={item}" for item in inputs.split()))
    np.testing.assert_array_equal(np.load("y.npy"), B - A)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i absent.npy", "cannot read absent.npy: No such file"),
        ("-i .", "cannot read .: it is not a regular file"),
        ("-i objects.npy", "pickled objects"),
        ("-i objects.npz", "pickled objects"),
        ("-i pickle.npy", "a Python pickle"),
        ("-i checkpoint.npz", "zip archive of other things"),
        ("-i short.npy", "truncated"),
        ("-i short.npz", "truncated"),
        ("-i empty.pb", "it is empty"),
        ("-i model.onnx", "cannot read model.onnx"),
        ("-i strangers.npz", "holds 'c', but the model's inputs are 'a', 'b'"),
        ("-i c=a.npy", "no input 'c'"),
        ("-i b=strangers.npz", "has no array 'b'"),
        ("-i a.npy", "no file for input 'b'"),
        ("-i named.npz -i a=a.npy", "'a' is given twice"),
        ("-i named.npz -i a.npy", "found 3 tensors"),
        ("-i doubles.npy -i b.npy", "must be float32, found float64"),
        ("-i row.npy -i b.npy", "batch axis is missing"),
        ("-i named.npz --shape a=2x3", "both a file and a --shape"),
        ("--shape 2x3", "must name one of the inputs"),
        ("--shape a=2x-3", "takes sizes"),
        ("--shape a=2x4", "was given the shape [2, 4]"),
        ("--dim m=2", "the named ones are 'n'"),
        ("--dim n=two", "takes a name and a size"),
        ("--dim n=999999999999999999", "cannot make up inputs of that size"),
        ("--fetch hiden", "similar names: 'hidden'"),
        ("--fetch hidden --fetch y -o y.npy", "use a .npz file"),
        ("-o y.csv", "saved as .npz, .npy or .pb"),
        ("-o absent/y.npy", "cannot write absent"),
    ],
)
def test_refusals(cli, files, arguments, message):
    assert message in cli.refusal("run", "model.onnx", *arguments.split())


def test_fill_matches_the_files(cli, files):
    assert cli.json("run", "model.onnx", "-i", "a.npy", "--fill")["inputs"]["b"]["shape"] == [2, 3]


def test_prints_and_saves(cli, files):
    command = ["run", "model.onnx", "-i", "named.npz"]
    assert f"{(B - A)[0, 1]:.6g}" in cli(*command)
    assert cli.json(*command)["outputs"] == {"y": {"dtype": "float32", "shape": [2, 3], "values": (B - A).tolist()}}
    cli(*command, "-o", "y.pb")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(onnx.load_tensor("y.pb")), B - A)
    cli(*command, "--fetch", "hidden", "--fetch", "y", "-o", "both.npz")
    np.testing.assert_equal(dict(np.load("both.npz")), {"hidden": A - B, "y": B - A})


def test_a_failed_save_leaves_the_old_file(cli, files, monkeypatch):
    def fill_the_disk(file, _):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    before = sorted(Path().iterdir())
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert "No space left" in cli.refusal("run", "model.onnx", "-o", "a.npy")
    np.testing.assert_array_equal(np.load("a.npy"), A)
    assert sorted(Path().iterdir()) == before


def test_strings_and_narrow_floats_need_no_pickle(cli):
    write("(string[2] s, bfloat16[2] h) => (string[2] file, bfloat16[2] y) { file = Identity(s)  y = Neg(h) }")
    np.savez("in.npz", s=["né", "b"], h=np.array([1.5, -2], ml_dtypes.bfloat16))
    cli("run", "model.onnx", "-i", "in.npz", "-o", "out.npz")
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"file": ["né", "b"], "y": [-1.5, 2]}


def test_strings_in_a_tensor_proto(cli):
    write("(string[2] s) => (string[2] t) { t = StringConcat(s, s) }")
    save_pb("s.pb", np.array(["é", ""], object))
    assert cli.json("run", "model.onnx", "-i", "s.pb")["outputs"]["t"]["values"] == ["éé", ""]


def test_outputs_that_are_no_plain_numbers(cli):
    write("""(float[1, 2] x) => (seq(map(int64, float)) maps, float[1, 2] odd, float[0] none) <float zero = {0}> {
        maps = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 7]>(x)
        odd = Div(x, zero)
        none = Constant<value = float[0] {}>()
    }""")
    np.save("x.npy", np.float32([[0, 2]]))
    outputs = cli.json("run", "model.onnx", "-i", "x.npy")["outputs"]
    assert [output["values"] for output in outputs.values()] == [[{"5": 0, "7": 2}], [["nan", "inf"]], []]
    assert "[5: 0, 7: 2]" in cli("run", "model.onnx", "-i", "x.npy")
    assert "'maps' is no tensor" in cli.refusal("run", "model.onnx", "-o", "out.npz")


def test_fallback_is_one_warning_or_a_refusal(cli):
    write(DIFFERENCE)
    with fake_device():
        assert cli.json("run", "model.onnx", "-d", "fake")["device"] == "fake:0"
        assert cli.stderr == "warning: fake:0 lacks Sub: these run on the CPU\n"
        assert "Sub" in cli.refusal("run", "model.onnx", "-d", "fake", "--no-fallback")


@pytest.mark.hub
def test_a_model_from_the_hub_needs_no_help(cli):
    outputs = cli.json("run", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")["outputs"]
    assert outputs["last_hidden_state"]["shape"] == [1, 16, 384]
