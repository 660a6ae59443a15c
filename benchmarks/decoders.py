"""Build the text generation models: python decoders.py [NAME ...]

They land in $CLIKA_ZOO/decoders/NAME, as onnxruntime-genai's model builder writes them. Three are for timing, and each
has its twin for llama.cpp beside it: `smollm2_int4` and `smollm2_f32` have trained weights, and `large_int4` has half
a billion random ones. The others are small, have random weights, and stand for their families' graphs.
Needs build.py's packages, onnxruntime-genai and gguf.
"""

import functools
import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gguf
import torch
import transformers
from build import ZOO
from huggingface_hub import snapshot_download
from onnxruntime_genai.models import builder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
SMALL = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
#: Qwen2.5-0.5B's sizes, with two more layers: 524 million parameters.
LARGE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 26,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
HEADS = {"head_dim": 32}
WINDOWS = HEADS | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
IMAGE_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
LINEAR_ATTENTION = HEADS | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": IMAGE_ROPE | {"mrope_section": [2, 1, 1]},
}
LONG_ROPE = {"type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
#: The model type of transformers, the fields that differ from SMALL, and the builder's precision.
FAMILIES = {
    "ernie": ("ernie4_5", HEADS, "int4"),
    "gemma": ("gemma", HEADS, "int4"),
    "gemma2": ("gemma2", WINDOWS | {"tie_word_embeddings": False}, "int4"),
    "gpt_oss": ("gpt_oss", WINDOWS | LOCAL_EXPERTS, "fp32"),
    "granite": ("granite", {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}, "int4"),
    "granite_moe": (
        "granitemoehybrid",
        LOCAL_EXPERTS | {"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
        "int4",
    ),
    "hunyuan": ("hunyuan_v1_dense", HEADS, "int4"),
    "lfm2": ("lfm2", CONVOLUTIONS, "fp32"),
    "lfm2_moe": ("lfm2_moe", CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1}, "int4"),
    "mistral": ("mistral", {"sliding_window": None}, "int4"),
    "nemotron": ("nemotron", {}, "int4"),
    "olmo": ("olmo", {}, "int4"),
    "phi": ("phi", {"num_key_value_heads": 4}, "int4"),
    "phi3_long": ("phi3", {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE}, "int4"),
    "qwen2": ("qwen2", {}, "fp32"),
    "qwen3": ("qwen3", HEADS, "int4"),
    "qwen3_5": ("qwen3_5", LINEAR_ATTENTION, "int4"),
    "qwen3_5_moe": ("qwen3_5_moe", LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 128}, "int4"),
    "qwen3_vl": ("qwen3_vl", HEADS | {"rope_parameters": IMAGE_ROPE | {"mrope_section": [6, 5, 5]}}, "int4"),
}
#: The builder reads these families only from a checkpoint that also sees images.
WITH_VISION = ("qwen3_5", "qwen3_5_moe", "qwen3_vl")
SMALL_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


def checkpoint():
    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def convert(source, folder, precision):
    with tempfile.TemporaryDirectory() as cache:
        arguments = None, source, str(folder), precision, "cpu", cache
        builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))


def random_decoder(folder, kind, fields, precision):
    torch.manual_seed(0)
    if kind in WITH_VISION:
        config = transformers.AutoConfig.for_model(
            kind, text_config=fields | SPECIAL_TOKENS, vision_config=SMALL_VISION
        )
        net = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(kind, **fields | SPECIAL_TOKENS)
        net = transformers.AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as source:
        net.save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained(checkpoint()).save_pretrained(source)
        convert(source, folder, precision)
    return net


def write_gguf(net, path, kind):
    """A Llama's weights with no vocabulary, which is all that llama.cpp's benchmarks need."""
    config, writer = net.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in net.named_parameters():
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def smollm2(folder, precision, gguf_type):
    convert(checkpoint(), folder, precision)
    net = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    write_gguf(net, folder / "model.gguf", gguf_type)


def large(folder):
    write_gguf(random_decoder(folder, "llama", LARGE, "int4"), folder / "model.gguf", "Q4_0")


BUILDS = {
    "smollm2_int4": functools.partial(smollm2, precision="int4", gguf_type="Q4_0"),
    "smollm2_f32": functools.partial(smollm2, precision="fp32", gguf_type="BF16"),
    "large_int4": large,
} | {
    name: functools.partial(random_decoder, kind=kind, fields=SMALL | fields, precision=precision)
    for name, (kind, fields, precision) in FAMILIES.items()
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        BUILDS[name](ZOO / "decoders" / name)
        print("built", name, flush=True)
