import numpy as np
import pytest
from support.rewrites import check_rewrite, floats, ints, operators, optimized, parse

F32 = np.float32
CONSTANTS = {
    "w": floats(6, 4, 3, 3),
    "grouped": floats(6, 2, 3, 3),
    "up": floats(4, 3, 3, 2),
    "box": np.ones((6, 4, 3, 3), F32),
    "b": floats(6),
    "gain": floats(6) + 3,
    "shift": floats(6) * 2,
    "mean": floats(6) - 1,
    "var": floats(6) ** 2,
    "channels": floats(6, 1, 1),
    "batches": floats(6, 1, 1, 1),
    "scalar": F32(1.5),
    "zero": F32(0),
    "infinity": F32(np.inf),
    "around": ints(0, 0, 1, 2, 0, 0, 3, 0),
    "cropping": ints(0, 0, -1, 0, 0, 0, 1, 0),
    "more_batches": ints(1, 0, 0, 0, 0, 0, 0, 0),
    "last": ints(-1),
    "both_ends": ints(1, 2),
}
NORM = "y = BatchNormalization<epsilon=0.125>(c, gain, shift, mean, var)"


def network(body, inputs="", outputs="", opset=18):
    return parse(f"(float[1,4,8,8] x {inputs}) => (float[?,?,?,?] y {outputs}) {{ {body} }}", opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Conv(x, w, b) {NORM}", "Conv"),
        (f"c = Conv<group=2, strides=[2,1]>(x, grouped) {NORM}", "Conv"),
        (f"c = ConvTranspose<group=2, strides=[2,2]>(x, up, b) {NORM}", "ConvTranspose"),
        (f"c = Conv(x, w) {NORM.replace('y =', 'n =')} d = Conv(x, w, b) y = Add(n, d)", "Conv Conv Add"),
        (f"c = Conv(x, w) {NORM.replace('y =', 'n =')} y = Add(n, c)", "Conv BatchNormalization Add"),
        ("c = Conv(x, w) m = Mul(channels, c) a = Add(m, channels) s = Sub(a, scalar) y = Div(s, channels)", "Conv"),
        ("c = ConvTranspose<group=2>(x, up) y = Mul(c, channels)", "ConvTranspose"),
        ("c = Conv(x, w) y = Add(c, b)", "Conv Add"),  # along the width, which equals the number of channels
        ("c = Conv(x, w) y = Add(c, batches)", "Conv Add"),
        ("c = Conv(x, w) y = Sub(channels, c)", "Conv Sub"),
        ("c = Conv(x, w) y = Div(channels, c)", "Conv Div"),
        ("c = Conv(x, box) y = Div(c, scalar)", "Conv Div"),
        ("c = Conv(x, w) y = Div(c, zero)", "Conv Div"),
        ("c = Conv(x, w, b) y = Mul(c, infinity)", "Conv Mul"),
        ("p = Pad(x, around) y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, w)", "Conv"),
        ('p = Pad(x, around, zero) y = Conv<auto_pad="VALID">(p, w)', "Conv"),
        ('p = Pad(x, both_ends, "", last) y = Conv(p, w)', "Conv"),
        ('p = Pad(x, around) y = Conv<auto_pad="SAME_UPPER">(p, w)', "Pad Conv"),
        ("p = Pad(x, around, scalar) y = Conv(p, w)", "Pad Conv"),
        ('p = Pad<mode="reflect">(x, around) y = Conv(p, w)', "Pad Conv"),
        ("p = Pad(x, cropping) y = Conv(p, w)", "Pad Conv"),
        ("p = Pad(x, more_batches) y = Conv(p, w)", "Pad Conv"),
        ("p = Pad(x, around) y = ConvTranspose(p, up)", "Pad ConvTranspose"),
        ("p = Pad(x, around) y = MaxPool<kernel_shape=[2,2]>(p)", "Pad MaxPool"),
        ("p = Pad(x, around) y = AveragePool<kernel_shape=[2,2]>(p)", "Pad AveragePool"),
    ],
)
def test_folding_into_convolutions(body, expected):
    check_rewrite(network(body), expected, sizes=(1,))


@pytest.mark.parametrize(("value", "expected"), [(0.0, "Conv"), (1.0, "Pad Conv")])
def test_an_old_pad(value, expected):
    check_rewrite(network(f"p = Pad<pads=[0,0,1,2,0,0,3,0], value={value}>(x) y = Conv(p, w)", opset=10), expected)


def test_a_result_that_is_a_graph_output_is_kept():
    check_rewrite(network(f"c = Conv(x, w) {NORM}", outputs=", float[?,?,?,?] c"), "Conv BatchNormalization")


@pytest.mark.parametrize("declaration", ["float[6,4,3,3] w", "float[6] b", "float[6] mean"])
def test_overridable_parameters_are_not_folded(declaration):
    check_rewrite(network(f"c = Conv(x, w, b) {NORM}", inputs=f", {declaration}"), "Conv BatchNormalization")


def test_a_norm_in_training_mode_is_kept():
    body = "c = Conv(x, w) y, m, v = BatchNormalization<training_mode=1>(c, gain, shift, mean, var)"
    assert operators(optimized(network(body))) == "Conv BatchNormalization"


def test_the_convolution_keeps_its_name():
    (node,) = optimized(network(f'["stem"] c = Conv(x, w) {NORM}')).graph
    assert (node.name, node.outputs[0].name) == ("stem", "y")


def test_no_scale_moves_into_a_matrix_product():
    text = "(float[2,4] x) => (float[2,6] y) { p = MatMul(x, m) y = Mul(p, s) }"
    check_rewrite(parse(text, m=floats(4, 6), s=floats(6)), "MatMul Mul")
