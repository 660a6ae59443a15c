import pytest
from support.rewrites import check_rewrite, ints, parse

SPELT_OUT = """(float[N,3,3] x, float[N,3,3] other) => (float[?,3,3] y) {
    m = ReduceMax<axes=[2]>(x)
    d = Sub(x, m)
    e = Exp(d)
    s = ReduceSum(e, last)
    l = Log(s)
    y = Div(e, s)
}"""
KEPT = "ReduceMax Sub Exp ReduceSum Div"


@pytest.mark.parametrize(
    ("opset", "edits", "expected"),
    [
        (13, {}, "Softmax"),
        (13, {"Div(e, s)": "Sub(d, l)"}, "LogSoftmax"),
        (13, {"[2]": "[1]", "last": "middle"}, "Softmax"),
        (18, {"<axes=[2]>(x)": "(x, last)"}, "Softmax"),
        (11, {"(e, last)": "<axes=[-1]>(e)"}, "Softmax"),
        (11, {"(e, last)": "<axes=[1]>(e)", "[2]": "[1]"}, KEPT),
        (13, {"last": "middle"}, KEPT),
        (13, {"[2]": "[1,2]"}, KEPT),
        (13, {"[2]": "[2], keepdims=0"}, KEPT),
        (13, {">(x)": ">(other)"}, KEPT),
        (13, {"Div(e": "Div(d"}, KEPT),
        (13, {"Div(e, s)": "Sub(x, l)"}, "ReduceMax Sub Exp ReduceSum Log Sub"),
    ],
)
def test_softmaxes(opset, edits, expected):
    text = SPELT_OUT
    for old, new in edits.items():
        text = text.replace(old, new)
    check_rewrite(parse(text, opset, last=ints(-1), middle=ints(1)), expected)
