"""`load` has no report, so it warns of each transform that it had to undo."""

import numpy as np
import onnx
import pytest
from support.fake_device import Plugin, registered
from support.models import parse

import clika_core as clika
from clika_core.transform import Transform
from clika_transforms import remove_no_ops


def raising(model):
    raise ZeroDivisionError("by design")


def breaking(model):
    model.graph[0].op_type = "NoSuchOperator"
    return True


@pytest.fixture
def path(tmp_path):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check_every_load_warns(path, message):
    """The second load would be silent if the first had been kept in the cache of plans."""
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=message) as caught, clika.load(path) as graph:
            assert graph.run([np.float32([1, -2])])[0].tolist() == [-1, 2]
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("function", "cause"), [(raising, "ZeroDivisionError: by design"), (breaking, "NoSuchOp")])
def test_a_plugin_s_transform(path, function, cause):
    with registered(Plugin("cpu", transforms=[Transform("mine", function)])):
        check_every_load_warns(path, f"transform 'mine' was undone: .*{cause}")


def test_a_built_in_transform(path, monkeypatch):
    monkeypatch.setattr(remove_no_ops, "rewrite", lambda model, *_: raising(model))
    check_every_load_warns(path, "transform 'remove_no_ops' was undone: ZeroDivisionError: by design")
