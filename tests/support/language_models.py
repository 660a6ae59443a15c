"""Tiny decoders in the forms that exporters write, in folders with a tokenizer of bytes."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

#: Ids 0 to 255 are the bytes.
END, VOCABULARY, WIDTH, CONTEXT = 256, 260, 32, 400
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant: "
_TOKENS = "int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask"
_LOGITS = f"float[batch_size, sequence_length, {VOCABULARY}] logits"
_HEAD = """
    mixed = MatMul(attended, out)
    residual = Add(x, mixed)
    normal = LayerNormalization(residual, gain)
    logits = MatMul(normal, head)"""
_GROUPED = """
    q = MatMul(x, query)
    k = MatMul(x, key)
    v = MatMul(x, value)
    lengths = ReduceSum<keepdims = 0>(attention_mask, ones)
    last = Sub(lengths, one)
    last32 = Cast<to = 6>(last)
    mask_shape = Shape(attention_mask)
    total = Gather(mask_shape, one)
    total32 = Cast<to = 6>(total)
    ROTATION
    attended, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2, do_rotary = 1, local_window_size = WINDOW>
        (q, k, v, "past_key_values.0.key", "past_key_values.0.value", last32, total32, cosines, sines)"""
_ONE_ROTATION = "cosines = Identity(cos) sines = Identity(sin)"
_LONG_ROTATION = """is_long = Greater(total, switch)
    cosines, sines = If(is_long)<
        then_branch = long () => (float[?, 8] a, float[?, 8] b) { a = Identity(slow_cos) b = Identity(slow_sin) },
        else_branch = short () => (float[?, 8] c, float[?, 8] d) { c = Identity(cos) d = Identity(sin) }>"""
_SPELT_OUT = """
    place = Gather(places, position_ids)
    placed = Add(x, place)
    q3 = MatMul(placed, query) q4 = Reshape(q3, split) q = Transpose<perm = [0, 2, 1, 3]>(q4)
    k3 = MatMul(placed, key) k4 = Reshape(k3, split) k = Transpose<perm = [0, 2, 1, 3]>(k4)
    v3 = MatMul(placed, value) v4 = Reshape(v3, split) v = Transpose<perm = [0, 2, 1, 3]>(v4)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
    "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
    keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
    scores = MatMul(q, keys)
    counts = CumSum(attention_mask, one)
    key_positions = Sub(counts, one)
    query_positions = Unsqueeze(position_ids, twos)
    is_visible = LessOrEqual(key_positions, query_positions)
    masked = Where(is_visible, scores, lowest)
    shares = Softmax<axis = -1>(masked)
    heads = MatMul(shares, "present.0.value")
    by_token = Transpose<perm = [0, 2, 1, 3]>(heads)
    attended = Reshape(by_token, join)"""
_CONVOLUTION = """
    embedded = Gather(table, input_ids)
    channels = Transpose<perm = [0, 2, 1]>(embedded)
    window = Concat<axis = 2>("past_conv.1", channels)
    "present_conv.1" = Slice(window, minus_twos, far, twos)
    filtered = Conv<group = 32>(window, taps)
    x = Transpose<perm = [0, 2, 1]>(filtered)"""
KINDS = ("genai", "windowed", "long_rope", "optimum", "hybrid")


def write_decoder(folder, kind="genai", file="model.onnx"):
    """A decoder of one layer with random weights, and its folder."""
    depth = 16 if kind == "optimum" else "kv_cache_dim"
    inputs, outputs = [_TOKENS], [_LOGITS]
    for side in ("key", "value"):
        inputs.append(f'float[batch_size, 2, past_sequence_length, {depth}] "past_key_values.0.{side}"')
        outputs.append(f'float[batch_size, 2, total_sequence_length, {depth}] "present.0.{side}"')
    body = _CONVOLUTION if kind == "hybrid" else "x = Gather(table, input_ids)"
    if kind == "hybrid":
        inputs.append(f'float[batch_size, {WIDTH}, 2] "past_conv.1"')
        outputs.append(f'float[batch_size, {WIDTH}, 2] "present_conv.1"')
    if kind == "optimum":
        inputs.append("int64[batch_size, sequence_length] position_ids")
        body += _SPELT_OUT
    else:
        rotation = _LONG_ROTATION if kind == "long_rope" else _ONE_ROTATION
        body += _GROUPED.replace("ROTATION", rotation).replace("WINDOW", "8" if kind == "windowed" else "-1")
    _save(Path(folder, file), f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} {_HEAD} }}", _weights())
    return write_companions(folder)


def write_reciter(folder, text):
    """A decoder that follows each byte of `text`, which must all differ, by the next, and the last by END."""
    ids, table = [*text.encode(), END], np.zeros((VOCABULARY, VOCABULARY), np.float32)
    table[ids[:-1], ids[1:]] = 10
    graph = f"""(int64[b, n] input_ids, int64[b, past_length] past_ids) => (float[b, n, {VOCABULARY}] logits,
        int64[b, total] present_ids) {{
        present_ids = Concat<axis = 1>(past_ids, input_ids)
        logits = Gather(table, input_ids) }}"""
    _save(Path(folder, "model.onnx"), graph, {"table": table})
    return write_companions(folder)


def write_companions(folder):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte if byte in visible else 256 + hidden.index(byte)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": END, "content": "<end>", "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"eos_token": {"content": "<end>"}, "chat_template": TEMPLATE},
        "config.json": {"hidden_size": WIDTH, "num_attention_heads": 2, "max_position_embeddings": CONTEXT},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))
    return Path(folder)


def reference_logits(path, ids):
    """ONNX Runtime's logits for the last token, from one run of the whole text."""
    session = onnxruntime.InferenceSession(path)
    known = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))]}
    feeds = {name: np.array(rows, np.int64) for name, rows in known.items()}
    feeds["past_conv.1"] = np.zeros((1, WIDTH, 2), np.float32)
    empty = np.zeros((1, 2, 0, 16), np.float32)
    return session.run(["logits"], {port.name: feeds.get(port.name, empty) for port in session.get_inputs()})[0][0, -1]


def _weights():
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(["query", "key", "value", "out"], (WIDTH, WIDTH))
    shapes |= {"table": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY), "places": (CONTEXT, WIDTH)}
    shapes |= {"taps": (WIDTH, 1, 3), "gain": (WIDTH,)}
    weights = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    angles = np.arange(CONTEXT)[:, None] * 0.5 ** np.arange(8)
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "lowest": np.array(-1e30)}
    weights |= {"slow_cos": np.cos(angles / 4), "slow_sin": np.sin(angles / 4)}
    integers = {"one": 1, "switch": 40, "ones": [1], "twos": [2], "minus_twos": [-2], "far": [2**62]}
    integers |= {"split": [0, 0, 2, 16], "join": [0, 0, WIDTH]}
    return {n: x.astype(np.float32) for n, x in weights.items()} | {n: np.array(x) for n, x in integers.items()}


def _save(path, graph, initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> decoder {graph}')
    used = (onnx.numpy_helper.from_array(x, name) for name, x in initializers.items() if name in graph)
    model.graph.initializer.extend(used)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
