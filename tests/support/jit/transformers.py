"""Cases for every spelling of attention, and for the transformer operators around it."""

import numpy as np
from support.jit.cases import Case, Input, anything, byte_weights, fed, integers, normal, uniform, weights

MS = "com.microsoft."


def attention(text, **operands):
    return Case(text, **{"kernel": "attention", "tolerance": 4, "opset": 24} | operands)


def heads(count, tokens, depth=16, **keywords):
    return normal("B", count, tokens, depth, **keywords)


def _standard():
    qkv = {"q": heads(4, "N"), "k": heads(2, "M"), "v": heads(2, "M", 24)}
    flat = {"q": normal("B", "N", 64), "k": normal("B", "N", 32), "v": normal("B", "N", 32)}
    past = {"pk": heads(2, "H-8"), "pv": heads(2, "H-8")}
    yield attention("y = Attention(q, k, v)", **qkv)
    yield attention("y = Attention<is_causal=1, softcap=2.0, scale=0.5>(q, k, v)", **qkv)
    for mask in (anything("N", "M", dtype=bool), anything("B", 1, "N", 2, dtype=bool), normal("B", 4, "N", "M")):
        yield attention("y = Attention<is_causal=1>(q, k, v, mask)", mask=mask, **qkv)
    text = "y, y1, y2 = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q, k, v, mask, pk, pv)"
    yield attention(text, mask=normal("N", "N+H-8"), **flat, **past)
    halves = {name: normal(*x.dims, dtype=np.float16) for name, x in (flat | past).items()}
    yield attention(text.replace("mask", '""'), **halves, tolerance=1)
    yield attention('y = Attention<is_causal=1>(q, k, v, "", "", "", n)', n=integers(0, "M", "B"), **qkv)
    for stage in range(4):
        text = f'y, "", "", y1 = Attention<qk_matmul_output_mode={stage}, softcap=3.0>(q, k, v, mask)'
        yield attention(text, mask=anything("N", "M", dtype=bool), kernel=None, **qkv)
    odd = {"q": heads(7, "N", 21), "k": heads(1, "6*M", 21), "v": heads(1, "6*M", 43)}
    yield attention("y = Attention<is_causal=1>(q, k, v)", **odd)
    band = np.tri(2, 400, 300, dtype=bool) & ~np.tri(2, 400, 140, dtype=bool)
    yield attention("y = Attention(q, k, k, mask)", q=heads(3, 2), k=heads(1, 400), mask=fed(band))
    spoilt = weights(1, 1, 5, 8)
    spoilt[0, 0, 2, 3] = np.nan
    mask = np.tri(5, 6, -1, dtype=bool)
    yield attention("y = Attention(q, k, k, mask)", q=fed(spoilt), k=normal(1, 1, 6, 8), mask=fed(mask))


def _rotary():
    tables = {"cos": weights(200, 8), "sin": weights(200, 8)[::-1], "at": integers(0, 199, "B", "N")}
    for interleaved in (0, 1):
        yield Case(f"y = RotaryEmbedding<interleaved={interleaved}>(x, cos, sin, at)", x=heads(3, "N"), **tables)
        attributes = f"<interleaved={interleaved}, num_heads=2, rotary_embedding_dim=16>"
        yield Case(f"y = RotaryEmbedding{attributes}(x, cos, sin, at)", x=normal("B", "N", 42), **tables)
    yield Case("y = RotaryEmbedding(x, cos, sin)", x=heads(3, "N"), cos=normal("B", "N", 8), sin=normal("B", "N", 8))
    yield Case(f"y = {MS}RotaryEmbedding(x, at, cos, sin)", x=normal("B", "N", 48), **tables)
    text = f"y = {MS}RotaryEmbedding<num_heads=3, rotary_embedding_dim=6>(x, at, cos, sin)"
    yield Case(text, x=heads(3, "N"), **tables | {"at": integers(0, 9, 1)})


def total(expression):
    return Input((), np.dtype(np.int32), lambda generator, shape, **sizes: eval(expression, {}, sizes))


def _grouped():
    def grouped(attributes="", extra="", past="H-8", tokens="N", length=None, last=None, **operands):
        length = length or f"{past}+{tokens}"
        text = f"""y, y1, y2 = {MS}GroupQueryAttention<num_heads=4, kv_num_heads=2{attributes}>(
            q, {'"", ""' if "q" in operands else "k, v"}, pk, pv, last, total{extra})"""
        if "q" not in operands:
            operands |= {"q": normal("B", tokens, 64), "k": normal("B", tokens, 32), "v": normal("B", tokens, 32)}
        last = integers(last or f"{tokens}-1", f"{length}-1", "B", dtype=np.int32)
        return attention(text, pk=heads(2, past), pv=heads(2, past), last=last, total=total(length), **operands)

    tables = {"cos": weights(200, 8), "sin": weights(200, 8)[::-1]}
    yield grouped()
    yield grouped(", do_rotary=1", ", cos, sin", tokens=1, past="M", **tables)
    yield grouped(", do_rotary=1, rotary_interleaved=1", ", cos, sin", q=normal("B", "N", 128), **tables)
    yield grouped(", do_rotary=1", ", cos, sin, at", at=integers(0, 60, "B", "N"), **tables)
    yield grouped(", local_window_size=3, softcap=5.0", past=0, last="0")
    yield grouped(extra=', "", "", "", bias', bias=normal("B", 1, "N", "N+H"))
    yield grouped(past=160, length="N+H")
    yield grouped(", local_window_size=200", past="20*M", tokens=1)
    yield grouped(extra=', "", "", "", "", sink', past="9*M", tokens=3, sink=weights(4, scale=3))
    norms = {"qn": weights(16, scale=1), "kn": weights(16, scale=2)}
    yield grouped(", smooth_softmax=1, do_rotary=1", ', cos, sin, "", "", "", "", "", qn, kn', **tables, **norms)


def _encoders():
    qkv = {"q": normal("B", "N", 48), "k": normal("B", "M", 48), "v": normal("B", "M", 24), "bias": weights(120)}
    for mask in (
        integers(0, 1, "B", "M", dtype=np.int32),
        integers(0, 1, "B", "N", "M", dtype=np.int32),
        integers(1, "M", "B", dtype=np.int32),
        integers(0, "M", "2*B", dtype=np.int32),
    ):
        # A finite penalty this small keeps the rounding of wholly masked rows comparable.
        text = f"y = {MS}MultiHeadAttention<num_heads=3, mask_filter_value=-8.0>(q, k, v, bias, mask)"
        yield attention(text, mask=mask, **qkv)
    text = f'y, y1, y2 = {MS}MultiHeadAttention<num_heads=3, unidirectional=1>(q, k, v, bias, "", add, pk, pv)'
    yield attention(text, add=normal(1, 3, "N", "M+H"), pk=heads(3, "H"), pv=heads(3, "H", 8), **qkv)
    yield attention(f"y = {MS}MultiHeadAttention<num_heads=3>(q, k, k)", q=qkv["q"], k=heads(3, "M"))
    layer = {"x": normal("B", "N", 20), "w": weights(20, 96), "bias": weights(96)}
    ends = integers(1, "N", "B", dtype=np.int32)
    yield attention(f"y = {MS}Attention<num_heads=2>(x, w, bias, ends)", ends=ends, **layer)
    yield attention(f"y = {MS}Attention<num_heads=2, qkv_hidden_sizes=[40, 40, 16]>(x, w, bias)", **layer)
    text = f'y, y1 = {MS}Attention<num_heads=2, unidirectional=1>(x, w, bias, "", past)'
    yield attention(text, past=normal(2, "B", 2, "H-8", 16), **layer)
    yield attention(
        f"y = {MS}QAttention<num_heads=2>(x, w, bias, xs, ws, ends, xz, wz)",
        **layer | {"x": anything("B", "N", 20, dtype=np.uint8), "w": byte_weights(20, 96), "ends": ends},
        xs=fed(np.float32(0.01)),
        ws=uniform(0.002, 0.004, 96).array(),
        xz=fed(np.uint8(120)),
        wz=np.int8(2),
    )


def _norms():
    for dtype in (np.float32, np.float16):
        rows = {"x": normal("B", "N", 35, dtype=dtype), "skip": normal(1, "N", 35, dtype=dtype)}
        rows |= {"g": weights(35, dtype=dtype), "bias": weights(35, dtype=dtype)[::-1]}
        yield Case(f"y, y1, y2, y3 = {MS}SkipLayerNormalization(x, skip, g, g, bias)", **rows)
        yield Case(f'y, "", "", y1 = {MS}SkipSimplifiedLayerNormalization(x, skip, g, bias)', **rows)
    ids = integers(0, 49, "B", "N", dtype=np.int32)
    flags = integers(0, 1, "B", "N", dtype=np.int32)
    tables = {"ids": ids, "words": weights(50, 21), "places": weights(140, 21), "g": weights(21), "flags": flags}
    yield Case(f"y, y1, y2 = {MS}EmbedLayerNormalization(ids, flags, words, places, words, g, g, flags)", **tables)
    yield Case(f'y, y1 = {MS}EmbedLayerNormalization(ids, "", words, places, "", g, g, "", flags)', **tables)
    tables |= {name: byte_weights(*tables[name].shape, dtype=np.uint8) for name in ("words", "places", "g")}
    operands = "ids, flags, words, places, words, g, g, flags, s, t, t, s, t, z, u, z, u, z"
    yield Case(
        f"y, y1 = {MS}QEmbedLayerNormalization({operands})", s=0.01, t=0.03, z=np.uint8(99), u=np.uint8(130), **tables
    )


TRANSFORMER_CASES = [*_standard(), *_rotary(), *_grouped(), *_encoders(), *_norms()]
