import numpy as np
import pytest
from support.model_files import normal, write
from support.models import INVALID, parse, refused

import clika_core as clika
from clika_core._cli.inputs import InputOptions

ENCODER = "int64[b, s] input_ids, int64[b, s] attention_mask, int64[b, s] token_type_ids"
DECODER = (
    "int64[b, new] input_ids, int64[b, {mask}] attention_mask, int64[b, new] position_ids, float[b, 2, p, 4] past_0"
)


def made_up(inputs, nodes="y = Constant<value_float = 0.0>()", *, initializers=None, **options):
    model = parse(f"g ({inputs}) => (float y) {{ {nodes} }}", **(initializers or {}))
    return InputOptions(**options).feeds(clika.OnnxModel.open(model))


@pytest.mark.parametrize(
    ("inputs", "options", "shapes"),
    [
        (ENCODER, {}, [(1, 16)] * 3),
        (ENCODER, {"sizes": ["s=5", "b=2"]}, [(2, 5)] * 3),
        (ENCODER, {"shapes": ["input_ids=3,7"]}, [(3, 7)] * 3),
        ("int64[?, ?] ids, int64[?, ?] mask", {"shapes": ["ids=1x7"]}, [(1, 7)] * 2),
        (DECODER.format(mask="total"), {}, [(1, 16)] * 3 + [(1, 2, 0, 4)]),
        (DECODER.format(mask="total"), {"sizes": ["p=9", "new=1"]}, [(1, 1), (1, 10), (1, 1), (1, 2, 9, 4)]),
        (DECODER.format(mask="new"), {"sizes": ["p=9", "new=1"]}, [(1, 1), (1, 10), (1, 1), (1, 2, 9, 4)]),
        (DECODER.format(mask="total"), {"sizes": ["total=3"]}, [(1, 16), (1, 3), (1, 16), (1, 2, 0, 4)]),
        ("float[n, c, h, w] x", {}, [(1, 3, 224, 224)]),
        ("uint8[?, ?, ?, 3] x", {}, [(1, 224, 224, 3)]),
        ("float[n, 3, h, w] x, float[n, 1, rows, columns] mask", {}, [(1, 3, 224, 224), (1, 1, 224, 224)]),
        ("float[n, t] audio", {}, [(1, 16_000)]),
        ("float[n, 80, t] mel, float gain", {}, [(1, 80, 128), ()]),
        ("float[] x", {"shapes": ["(2, 3)"]}, [(2, 3)]),
    ],
)
def test_shapes(inputs, options, shapes):
    assert [array.shape for array in made_up(inputs, **options).values()] == shapes


def test_inputs_that_steer_a_model_get_their_usual_values():
    feeds = made_up(DECODER.format(mask="total") + ", bool[1] use_cache_branch", sizes=["p=3", "new=2"])
    assert feeds["attention_mask"].tolist() == [[1] * 5]
    assert feeds["position_ids"].tolist() == [[3, 4]]
    assert feeds["use_cache_branch"].tolist() == [True]
    assert not made_up(ENCODER)["token_type_ids"].any()
    feeds = made_up("int64[b, n] input, int64[b] input_lengths, float[3] scales, int64 sr", sizes=["n=9"])
    assert [feeds[name].tolist() for name in ("input_lengths", "scales", "sr")] == [[9], [1, 1, 1], 16_000]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(table, ids)",
        "flat = Flatten(ids)  y = Gather(table, flat)",
        "wide = Cast<to = 11>(table)  y = Gather(wide, ids)",
        "first = Gather<axis = 1>(table, ids)  y = Gather(table, ids)",
    ],
)
def test_token_ids_cover_their_table_and_no_more(nodes):
    ids = made_up("int32[1, 500] ids", nodes, initializers={"table": normal(7, 20)})["ids"]
    assert (ids.dtype, set(ids.flat)) == (np.int32, set(range(7)))


@pytest.mark.parametrize("kind", ["bool", "string", "int8", "uint4", "uint64", "float16", "bfloat16", "complex64"])
def test_each_type_is_one_that_the_graph_takes(cli, kind):
    assert cli.json("run", write(f"({kind}[2, n] x) => ({kind}[2, n] y) {{ y = Identity(x) }}"))["outputs"]["y"][
        "values"
    ]


def test_the_seed_decides():
    first, again, other = (made_up("float[9] x", seed=seed)["x"].tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("inputs", "message"), [("float[] x", "--shape"), ("map(int64, float) x", "cannot make up")])
def test_what_cannot_be_guessed(inputs, message):
    with refused(INVALID, message):
        made_up(inputs)
