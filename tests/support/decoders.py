"""Small decoders of two layers, in each spelling of a cache."""

import numpy as np
from support.models import parse

HEADS, KEY_HEADS, DEPTH = 6, 2, 16
WIDTH = HEADS * DEPTH
CACHES = {f"past_{kind}{layer}": f"present_{kind}{layer}" for layer in range(2) for kind in "kv"}

_GROUPED = """
    a#, present_k#, present_v# = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2, do_rotary=1 @>(
    q#, k#, v#, past_k#, past_v#, last, total, cos, sin)"""
SPELLINGS = {
    "grouped": _GROUPED.replace("@", ""),
    "windowed": _GROUPED.replace("@", ", local_window_size=150, softcap=9.0, sliding_window_cache=1"),
    "attention": """a#, present_k#, present_v# = Attention<q_num_heads=6, kv_num_heads=2, is_causal=1>(
        q#, k#, v#, "", past_k#, past_v#)""",
    "concat": """
        k4# = Reshape(k#, split) kt# = Transpose<perm=[0,2,1,3]>(k4#) present_k# = Concat<axis=-2>(past_k#, kt#)
        v4# = Reshape(v#, split) vt# = Transpose<perm=[0,2,1,3]>(v4#) present_v# = Concat<axis=2>(past_v#, vt#)
        shape# = Shape<start=2, end=3>(past_k#) seen# = Squeeze(shape#) end# = Squeeze(length)
        rows# = Range(seen#, end#, one) column# = Unsqueeze(rows#, second) keys# = Range(zero, end#, one)
        shown# = LessOrEqual(keys#, column#) q4# = Reshape(q#, split) qt# = Transpose<perm=[0,2,1,3]>(q4#)
        y# = Attention(qt#, present_k#, present_v#, shown#) yt# = Transpose<perm=[0,2,1,3]>(y#)
        a# = Reshape(yt#, merge)""",
}
_LAYER = """n# = RMSNormalization(x#, gain) q# = MatMul(n#, wq#) k# = MatMul(n#, wk#) v# = MatMul(n#, wv#) @
    o# = MatMul(a#, wo#) $ = Add(x#, o#)"""


def decoder(spelling, dtype=np.float32):
    rng, kind = np.random.default_rng(0), {np.float32: "float", np.float16: "float16"}[dtype]
    shapes = {"table": (50, WIDTH), "head": (WIDTH, 50), "cos": (600, DEPTH // 2), "sin": (600, DEPTH // 2)}
    for layer in range(2):
        shapes |= {f"w{n}{layer}": (WIDTH, WIDTH if n in "qo" else KEY_HEADS * DEPTH) for n in "qkvo"}
    constants = {name: (rng.standard_normal(shape) * 0.2).astype(dtype) for name, shape in shapes.items()}
    integers = {"split": [0, 0, -1, DEPTH], "merge": [0, 0, -1], "second": [1], "zero": 0, "one": 1}
    constants |= {name: np.array(x) for name, x in integers.items()} | {"gain": np.ones(WIDTH, dtype)}
    layer = _LAYER.replace("@", SPELLINGS[spelling])
    pasts = ", ".join(f"{kind}[B, {KEY_HEADS}, P, {DEPTH}] {name}" for name in CACHES)
    presents = ", ".join(f"{kind}[B, {KEY_HEADS}, T, {DEPTH}] {name}" for name in CACHES.values())
    text = f"""g (int64[B, S] ids, int64[B, T] mask, {pasts}) => ({kind}[B, S, 50] logits, {presents}) {{
        length = Shape<start=1>(mask) total = Cast<to=6>(length)
        count = ReduceSum<keepdims=0>(mask, second) before = Sub(count, one) last = Cast<to=6>(before)
        x0 = Gather(table, ids)
        {" ".join(layer.replace("#", str(i)).replace("$", f"x{i + 1}") for i in range(2))}
        logits = MatMul(x2, head)
    }}"""
    return parse(text, ir_version=11, opsets='"": 23, "com.microsoft": 1', **constants)


def feeds(ids, seen):
    """For the next `ids` of one text."""
    return {"ids": np.array([ids]), "mask": np.ones((1, seen + len(ids)), np.int64)}
