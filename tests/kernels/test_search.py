"""Operators that generate sequences, around tiny models whose logits depend on every input, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.microsoft import microsoft
from support.oracle import assert_close, other_noise
from support.single_node import f32, noise

VOCABULARY, EOS, PAD = 12, 3, 1
CACHE = "float[b, 2, {}, 2] {}"


def i32(*values):
    return np.array(values, np.int32)


def subgraph(inputs, outputs, body):
    graph = onnx.parser.parse_graph(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    tables = {"words": noise(VOCABULARY, 4), "places": noise(32, 4), "qkv": noise(4, 12), "bias": noise(12)}
    tables |= {"head": other_noise(4, VOCABULARY), "split": np.array([0, 0, 2, 2]), "row": np.array([0, 1, 4])}
    tables |= {"time": np.array([2]), "second": np.array([1])}
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in tables.items() if name in used)
    return graph


def gpt():
    inputs = "int32[b, s] input_ids", "int32[b, s] position_ids", "int32[b, t] attention_mask"
    body = """w = Gather(words, input_ids)  p = Gather(places, position_ids)  x = Add(w, p)
        y, present_0 = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, qkv, bias, attention_mask, past_0)
        z = Add(x, y)  t = Tanh(z)  logits = MatMul(t, head)"""
    outputs = f"float[b, s, {VOCABULARY}] logits", "float[2, b, 2, t, 2] present_0"
    return {"decoder": subgraph([*inputs, "float[2, b, 2, p, 2] past_0"], outputs, body)}


def caches(prefix, kind, length):
    return [CACHE.format(length, f"{prefix}_{part}_{kind}_0") for part in ("key", "value")]


def as_caches(x, kind):
    return f"""{x}_split = Reshape({x}, split)  {kind}_k = Transpose<perm = [0, 2, 1, 3]>({x}_split)
        {kind}_v = Sin({kind}_k) """


def encoder_decoder(whisper=False, first_step=True, tokens="1", context=("int32[b, e] encoder_attention_mask",)):
    encode = "encoder_hidden_states = Transpose<perm = [0, 2, 1]>(encoder_input_ids) "
    inputs = ["float[b, 4, e] encoder_input_ids"]
    if not whisper:
        encode = """w = Gather(words, encoder_input_ids)  m = Cast<to = 1>(encoder_attention_mask)
            column = Unsqueeze(m, time)  encoder_hidden_states = Mul(w, column) """
        inputs = ["int32[b, e] encoder_input_ids", "int32[b, e] encoder_attention_mask"]
    encode += as_caches("encoder_hidden_states", "cross")
    encode += "present_key_cross_0 = Identity(cross_k)  present_value_cross_0 = Identity(cross_v) "
    outputs, logits = caches("present", "cross", "e"), f"float[b, s, {VOCABULARY}] logits"
    if first_step:
        inputs += ["int32[b, s] decoder_input_ids"]
        outputs = [logits, "float[b, e, 4] encoder_hidden_states", *caches("present", "self", "s"), *outputs]
        encode += f"""x = Gather(words, decoder_input_ids) {as_caches("x", "self")}  logits = MatMul(x, head)
            present_key_self_0 = Identity(self_k)  present_value_self_0 = Identity(self_v)"""
    decode = f"""all = Gather(words, input_ids)  x = ReduceMean(all, second) {as_caches("x", "self")}
        present_key_self_0 = Concat<axis = 2>(past_key_self_0, self_k)
        present_value_self_0 = Concat<axis = 2>(past_value_self_0, self_v)
        seen = Concat<axis = 2>(present_key_self_0, present_value_self_0, past_key_cross_0, past_value_cross_0)
        total = ReduceSum(seen, time)  flat = Reshape(total, row)  t = Sin(flat)  logits = MatMul(t, head)"""
    past = *caches("past", "self", "p"), *caches("past", "cross", "e")
    decoder = subgraph(
        [f"int32[b, {tokens}] input_ids", *context, *past], [logits, *caches("present", "self", "t")], decode
    )
    graphs = {"encoder": subgraph(inputs, outputs, encode), "decoder": decoder}
    return graphs | {"model_type": 2 if whisper else 1, "decoder_start_token_id": 2}


def search(op_type, *inputs, **attributes):
    return microsoft(op_type, *inputs, **{"eos_token_id": EOS, "pad_token_id": PAD} | attributes)


def beams(x, *inputs, op_type="BeamSearch", outputs=2, **attributes):
    inputs = inputs or (f32([1.1]),)
    return search(op_type, x, i32(12), i32(6), i32(3), i32(2), *inputs, outputs=outputs, **attributes)


IDS = i32([PAD, 5, 7], [4, 2, 9])
ALLOWED, FIRST = (np.arange(VOCABULARY) != 8).astype(np.int32), (noise(2, VOCABULARY) > 0).astype(np.int32)
HIDDEN = "float[b, e, 4] encoder_hidden_states"
SOUND, WHISPER = noise(1, 4, 5), encoder_decoder(whisper=True, context=())
TOKENS = {"beginning_timestamp": 8, "no_timestamps": 7, "start_of_lm": 6, "translate": 5, "transcribe": 4}


@pytest.mark.parametrize(
    "case",
    [
        search("GreedySearch", IDS, i32(12), **gpt()),
        search("GreedySearch", IDS, i32(12), i32(6), f32([1.5]), ALLOWED, FIRST, no_repeat_ngram_size=2, **gpt()),
        search(
            "GreedySearch", IDS, i32(9), *[None] * 4, i32([1, 0, 1], [1, 1, 1]), init_decoder=gpt()["decoder"], **gpt()
        ),
        search("Sampling", IDS, i32(12), i32(12), top_p=0.9, temperature=2.0, min_tokens_to_keep=1, **gpt()),
        search("Sampling", IDS, i32(12), i32(12), *[None] * 5, i32(7), top_p=0.7, custom=1, **gpt()),
        beams(IDS, **gpt()),
        beams(IDS[:1], outputs=3, eos_token_id=0, **gpt()),
        beams(IDS, f32([0.5]), f32([1.3]), ALLOWED, FIRST, no_repeat_ngram_size=2, early_stopping=1, **gpt()),
        *(beams(IDS[:1], f32([0.1]), eos_token_id=eos, **gpt()) for eos in range(4, 9)),
        beams(IDS, **encoder_decoder()),
        beams(IDS, **encoder_decoder(first_step=False)),
        beams(IDS, **encoder_decoder(tokens="s", context=("int32[b, e] encoder_attention_mask", HIDDEN))),
        beams(IDS, **encoder_decoder(context=("int32[b, e] encoder_input_ids", "int32[b, e] encoder_attention_mask"))),
        beams(SOUND, **WHISPER),
        beams(SOUND, f32([1]), *[None] * 4, i32([2, 5]), **encoder_decoder(whisper=True, context=(HIDDEN,))),
        beams(
            *(SOUND, f32([1]), *[None] * 4, i32([2, 4]), i32(1), None, None, f32([0.7])),
            **{"op_type": "WhisperBeamSearch", **WHISPER, **{f"{name}_token_id": n for name, n in TOKENS.items()}},
        ),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime(1e-4)


def test_a_great_presence_penalty_forbids_tokens():
    inputs, settings = (IDS, i32(12), i32(12), None), {"top_p": 0.9, **gpt()}
    penalized = search("Sampling", *inputs, None, None, None, 1 - FIRST[[0, 0]], presence_penalty=1e4, **settings)
    assert_close(penalized.run(), search("Sampling", *inputs, FIRST[0], **settings).run_onnxruntime())


def test_the_prompt_must_leave_room():
    search("GreedySearch", IDS, i32(3), **gpt()).assert_refused("max_length of 3")
