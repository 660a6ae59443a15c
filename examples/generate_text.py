"""Continue a text token by token, printing as it goes, while the key/value cache stays on the device.

The model is a decoder that takes input_ids, attention_mask, position_ids and past_key_values.*, and gives logits
and present.*, as Hugging Face's exports do.

pip install ".[hub]" "tokenizers>=1"
python examples/generate_text.py smollm2.onnx "The capital of France is"
"""

import argparse
import itertools

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import clika_core as clika

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP_TOKENS = ("<|endoftext|>", "<|im_end|>", "</s>")


def generate(graph, prompt):
    """Yield the likeliest next token, again and again."""
    device = graph.device
    # Once an input is on the device, the outputs stay there too. So the cache never crosses to the host.
    cache = {
        spec.name: device.upload(np.zeros((1, spec.dims[1], 0, spec.dims[3]), spec.dtype))
        for spec in graph.inputs()
        if spec.name.startswith("past_key_values")
    }
    new, past = prompt, 0
    while True:
        total = past + len(new)
        feeds = {"input_ids": [new], "attention_mask": [[1] * total], "position_ids": [[*range(past, total)]], **cache}
        outputs = dict(zip(graph.output_names, graph.run([feeds[name] for name in graph.input_names]), strict=True))
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        token = int(device.download(outputs["logits"])[0, -1].argmax())
        yield token
        new, past = [token], total


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file, or hf://ORG/REPO/PATH.onnx")
    parser.add_argument("prompt")
    parser.add_argument("--tokenizer", help="the model's tokenizer.json; by default, SmolLM2's")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(args.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    stops = {tokenizer.token_to_id(token) for token in STOP_TOKENS}
    prompt = tokenizer.encode(args.prompt).ids
    stream = tokenizer.decode_stream(prompt)
    with clika.load(args.model, args.device) as graph:
        print(args.prompt, end="", flush=True)
        for token in itertools.islice(generate(graph, prompt), args.tokens):
            if token in stops:
                break
            print(stream.step(token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
