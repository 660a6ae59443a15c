"""`padding_mask` gives the real tokens' results, computes no others, and refuses models that mix positions."""

import pickle

import numpy as np
import pytest
from support.jit.cases import Case, integers, normal, weights
from support.jit.guards import HOST, compiling_for

import clika_core as clika

WIDTH, LENGTH = 64, 150
CONSTANTS = {
    "table": weights(50, WIDTH, scale=1),
    "places": weights(LENGTH + 1, WIDTH),
    "distances": weights(2, LENGTH, LENGTH, scale=1),
    "taps": weights(WIDTH, WIDTH, 3),
    "gain": 1 + weights(WIDTH),
    **{name: normal(WIDTH, WIDTH, scale=0.15).array(name) for name in ("wq", "wk", "wv", "wo")},
}
CONSTANTS |= {"zero": 0, "one": 1, "low": -1e4, "none": 0.0, "lowest": -np.inf, "scale": 0.17}
CONSTANTS |= {"second": [1], "third": [2], "middle": [1, 2], "end": [999], "both": [0, 0]}
CONSTANTS |= {"heads": [0, 0, 2, 32], "whole": [0, 0, WIDTH], "flat": [-1, WIDTH], "by_head": [0, -1, 32]}
EMBED = """e = Gather(table, ids)  counted = CumSum(mask, one)  at = Gather(places, counted)  x = Add(e, at)
    keep = Cast<to=9>(mask)  keys = Unsqueeze(keep, middle)  bias = Where(keys, none, low)
    real = Unsqueeze(keep, third)  weight = Cast<to=1>(real)"""
PROJECT = "q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)"
SCORE = f"""{PROJECT}  q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4)  kt = Transpose<perm=[0, 2, 3, 1]>(k4)  vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    dots = MatMul(qt, kt)  s = Mul(dots, scale)"""
WEIGH = "p = Softmax(m)  c = MatMul(p, vt)  ct = Transpose<perm=[0, 2, 1, 3]>(c)  a = Reshape(ct, whole)"
ATTEND = f"{SCORE}  m = Add(s, bias)  {WEIGH}"
FINISH = "o = MatMul(a, wo)  r = Add(o, x)  h = LayerNormalization(r, gain)"
LAYERS = {
    "added mask": f"{ATTEND}  {FINISH}",
    "chosen mask": f"{SCORE}  m = Where(keys, s, lowest)  {WEIGH}  {FINISH}",
    "relative bias": f"""{SCORE}  n = Shape<start=2>(s)  d = Slice(distances, both, n, middle)  t = Add(s, d)
        m = Add(t, bias)  {WEIGH}  {FINISH}""",
    "rows merged": f"""{ATTEND}  a2 = Reshape(a, flat)  o2 = Gemm(a2, wo, gain)  n = Shape(x)  o = Reshape(o2, n)
        h = Add(o, x)""",
    "positions first": """xs = Transpose<perm=[1, 0, 2]>(x)  q = MatMul(xs, wq)  k = MatMul(xs, wk)  v = MatMul(xs, wv)
        q3 = Reshape(q, by_head)  k3 = Reshape(k, by_head)  v3 = Reshape(v, by_head)
        qt = Transpose<perm=[1, 0, 2]>(q3)  kt = Transpose<perm=[1, 2, 0]>(k3)  vt = Transpose<perm=[1, 0, 2]>(v3)
        s = MatMul(qt, kt)  twice = Concat<axis=1>(bias, bias)  rest = Shape<start=2>(twice)  n = Shape<end=1>(s)
        form = Concat<axis=0>(n, rest)  merged = Reshape(twice, form)  m = Add(s, merged)  p = Softmax(m)
        c = MatMul(p, vt)  ct = Transpose<perm=[1, 0, 2]>(c)  n3 = Shape(xs)  a = Reshape(ct, n3)  o = MatMul(a, wo)
        h = Transpose<perm=[1, 0, 2]>(o)""",
    "Attention": f"{PROJECT}  a = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, bias)  {FINISH}",
    "MultiHeadAttention": f"""{PROJECT}  short = Cast<to=6>(mask)
        a = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, , short)  {FINISH}""",
    "attention last": f"{ATTEND}  h = Identity(a)",
}
POOLINGS = {
    "mean": "w = Mul(h, weight)  t = ReduceSum<keepdims=0>(w, second)  u = ReduceSum<keepdims=0>(weight, second) "
    "y = Div(t, u)",
    "maximum": "w = Where(real, h, low)  y = ReduceMax<keepdims=0>(w, second)",
    "product": "w = Transpose<perm=[0, 2, 1]>(weight)  y = MatMul(w, h)",
    "first": "t = Gather<axis=1>(h, zero)  y = MatMul(t, wo)",
}
MIXERS = {
    "Softmax": f"{SCORE}  m = Identity(s)  {WEIGH}  y = MatMul(a, wo)",
    "Softmax ": f"{SCORE}  rows = Transpose<perm=[0, 1, 3, 2]>(bias)  m = Add(s, rows)  {WEIGH}  y = MatMul(a, wo)",
    "Attention": f"{PROJECT}  y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)",
    "ReduceMean": f"{ATTEND}  y = ReduceMean(a, second)",
    "Conv": "w = Mul(x, weight)  t = Transpose<perm=[0, 2, 1]>(w)  y = Conv<pads=[1, 1]>(t, taps)",
    "CumSum": "y = CumSum(x, one)",
    "Slice": "y = Slice(x, second, end, second)",
    "Concat": "y = Concat<axis=1>(x, x)",
    "LayerNormalization": "y = LayerNormalization<axis=1>(x, scale)",
    "DynamicQuantizeLinear": "y, s, z = DynamicQuantizeLinear(x)",
    "Trilu": "y = Trilu(x)",
}


def _model(text, dynamic=True, texts=5):
    inputs = {"ids": integers(0, 49, "B", "N"), "mask": integers(0, 1, "B", "N")}
    return Case(f"{EMBED}  {text}", sizes=[{"B": texts, "N": LENGTH}], **inputs, **CONSTANTS).model(dynamic)


def _feeds(length=LENGTH):
    """Padding on the right, none, on the left, in holes, and on all but one token."""
    generator, at = np.random.default_rng(0), np.arange(length)
    mask = np.stack([at < 7, at >= 0, at > length - 20, generator.random(length) < 0.3, at == 0]).astype(np.int64)
    mask[3, -1] = 1
    return {"ids": generator.integers(0, 49, mask.shape), "mask": mask}


def _expected(model, feeds):
    with np.errstate(all="ignore"):
        (y,) = clika.load(model, jit=False).run(feeds)
    return np.where(feeds["mask"][..., None], y, 0) if y.shape[:2] == feeds["mask"].shape else y


def _check(graph, model, feeds):
    np.testing.assert_allclose(graph.run(feeds)[0], _expected(model, feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("layer", LAYERS)
def test_real_tokens_keep_their_results_and_padding_is_zero(layer, jit):
    model = _model(f"{LAYERS[layer]}  y = Identity(h)")
    with compiling_for(HOST) if jit else np.errstate(), clika.load(model, padding_mask="mask", jit=jit) as graph:
        for feeds in _feeds(), _feeds(21), {name: x[3:4] for name, x in _feeds().items()}:
            _check(graph, model, feeds)


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("layer", ["added mask", "rows merged", "positions first"])
def test_products_get_only_the_real_rows(layer, dynamic):
    model, feeds = _model(f"{LAYERS[layer]}  y = Identity(h)", dynamic), _feeds()
    with clika.load(model, padding_mask="mask") as graph:
        _check(graph, model, feeds)
        graph.run(feeds, options=clika.ExecutionOptions(profile=True))
        steps = graph.executor.profile
    assert sum(step.flops for step in steps if "matmul" in step.kernel) == 4 * 2 * WIDTH**2 * feeds["mask"].sum()
    assert {step.kernel for step in steps if "attention" in step.kernel} == {"jit:attention.decoder"}


@pytest.mark.parametrize("layer", ["added mask", "attention last"])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling(pooling, layer):
    model, feeds = _model(f"{LAYERS[layer]}  {POOLINGS[pooling]}"), _feeds()
    feeds["mask"][:, 0] |= pooling == "first"
    _check(clika.load(model, padding_mask="mask"), model, feeds)


def test_scores_as_an_output_are_zero_for_padded_queries_and_keys():
    model, feeds = _model(f"{ATTEND}  y = Identity(p)"), _feeds(30)
    pairs = feeds["mask"][:, None, :, None] * feeds["mask"][:, None, None, :]
    (y,) = clika.load(model, padding_mask="mask").run(feeds)
    np.testing.assert_allclose(y, clika.load(model, jit=False).run(feeds)[0] * pairs, atol=1e-5)


def test_an_empty_text_or_batch_is_all_zeros():
    model, feeds = _model(f"{LAYERS['chosen mask']}  y = Identity(h)"), _feeds()
    with clika.load(model, padding_mask="mask") as graph:
        feeds["mask"][[0, 2]] = 0
        _check(graph, model, feeds)
        assert not graph.run(feeds | {"mask": 0 * feeds["mask"]})[0].any()
        assert graph.run({name: x[:0] for name, x in feeds.items()})[0].shape == (0, LENGTH, WIDTH)


def test_a_text_that_is_not_finite_spoils_no_other():
    inputs = {"e": normal("B", "N", WIDTH), "mask": integers(0, 1, "B", "N")}
    text = f"{EMBED.removeprefix('e = Gather(table, ids)')}  {LAYERS['added mask']}  {POOLINGS['mean']}"
    model = Case(text, **inputs, **CONSTANTS).model(True)
    feeds = {"e": normal(5, LENGTH, WIDTH).array(), "mask": _feeds()["mask"]}
    feeds["e"][1] = np.nan
    _check(clika.load(model, padding_mask="mask"), model, feeds)


def test_a_model_for_one_text():
    model = _model(f"{LAYERS['added mask']}  y = Identity(h)", dynamic=False, texts=1)
    _check(clika.load(model, padding_mask="mask"), model, {name: x[3:4] for name, x in _feeds().items()})


def test_a_mask_of_another_shape_is_refused_in_a_run():
    graph, feeds = clika.load(_model(f"{LAYERS['added mask']}  y = Identity(h)"), padding_mask="mask"), _feeds()
    with pytest.raises(clika.ClikaError, match="Reshape"):
        graph.run(feeds | {"mask": feeds["mask"][:1]})


def test_the_option_survives_pickling_and_compiling(tmp_path):
    model = _model(f"{LAYERS['added mask']}  y = Identity(h)")
    graph = clika.load(model, padding_mask="mask")
    graph.save_compiled(tmp_path / "model.clika")
    for copy in pickle.loads(pickle.dumps(graph)), clika.load_compiled(tmp_path / "model.clika"):
        _check(copy, model, _feeds())


@pytest.mark.parametrize("culprit", MIXERS)
def test_a_model_that_mixes_positions_is_refused(culprit):
    with pytest.raises(clika.ClikaError, match=f"padding_mask='mask' cannot be used.*{culprit.strip()} node") as caught:
        clika.load(_model(MIXERS[culprit]), padding_mask="mask", optimize=False)
    assert caught.value.code == clika.Status.INVALID_ARGUMENT


@pytest.mark.parametrize(("name", "message"), [("other", "none of the model's inputs"), (3, "name of an input")])
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(clika.ClikaError, match=message):
        clika.load(_model("y = Identity(x)"), padding_mask=name)


def test_a_mask_must_have_two_axes():
    model = Case("y = Mul(x, mask)", x=normal("N"), mask=normal("N")).model(True)
    with pytest.raises(clika.ClikaError, match=r"\[texts, positions\]"):
        clika.load(model, padding_mask="mask")
