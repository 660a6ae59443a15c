"""Measure perplexity on a fixed text: python perplexity.py [MODEL ...]

A model is one of decoders.py's, or a folder in onnxruntime-genai's form, as `clika quantize` writes from one. The text
is the start of the Python language reference, which Python ships in `pydoc_data`, so compare figures from one Python.
`--quantizers` first quantizes `smollm2_f32` to 4 bits with clika and with ONNX Runtime, and measures those.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from compare import ZOO
from tokenizers import Tokenizer

import clika_core
from clika_transforms.quantize import quantize

WINDOW = 512


def clika(folder, threads):
    graph = clika_core.load(folder / "model.onnx", threads=threads)
    carried = {name: name.replace("past_key_values", "present") for name in graph.input_names if "past" in name}
    return lambda ids: graph.run(
        {"input_ids": ids, "attention_mask": np.ones_like(ids)}, state=graph.new_state(carried)
    )[0]


def genai(folder, threads):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
    model = og.Model(config)

    def logits(ids):
        options = og.GeneratorParams(model)
        options.set_search_options(max_length=WINDOW + 1)
        generator = og.Generator(model, options)
        generator.append_tokens(ids.astype(np.int32))
        return generator.get_output("logits")

    return logits


ENGINES = {"clika": clika, "genai": genai}


def windows_of_text(folder, count):
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text[: count * WINDOW * 8]).ids
    return np.array(ids[: count * WINDOW]).reshape(count, 1, WINDOW)


def perplexity(logits_of, windows):
    losses = []
    for ids in windows:
        logits = logits_of(ids)[0, :-1]
        logits = logits - logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(WINDOW - 1), ids[0, 1:]])
    return float(np.exp(np.mean(losses)))


def quantized_copies(source, parent):
    """The model at 4 bits in blocks of 32: by clika, and by ONNX Runtime with and without zero points."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    for name in ("clika", "ort_symmetric", "ort_asymmetric"):
        folder = shutil.copytree(source, parent / name, ignore=shutil.ignore_patterns("model.*"))
        if name == "clika":
            quantize(source / "model.onnx", to="int4").save(folder / "model.onnx")
        else:
            model = onnx.load(source / "model.onnx")
            quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=name == "ort_symmetric")
            quantizer.process()
            onnx.save(quantizer.model.model, folder / "model.onnx")
        yield folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2_f32", "smollm2_int4"])
    parser.add_argument("--quantizers", action="store_true")
    parser.add_argument("--engines", default="clika,genai")
    parser.add_argument("--windows", type=int, default=16, help=f"how many pieces of {WINDOW} tokens")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(name) if Path(name).is_dir() else ZOO / "decoders" / name for name in args.models]
        if args.quantizers:
            folders = quantized_copies(ZOO / "decoders" / "smollm2_f32", Path(scratch))
        for folder in folders:
            windows = windows_of_text(folder, args.windows)
            found = {name: perplexity(ENGINES[name](folder, args.threads), windows) for name in args.engines.split(",")}
            print(f"{folder.name:16}{'   '.join(f'{name} {value:.3f}' for name, value in found.items())}", flush=True)


if __name__ == "__main__":
    main()
