"""Rank sentences by how close their meaning is to a question's, with the MiniLM sentence encoder.

pip install ".[hub]" "tokenizers>=1"
python examples/search_sentences.py "What should I cook tonight?"
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import clika_core as clika

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "The train to the airport leaves every twenty minutes.",
    "Simmer the lentils with garlic for an easy dinner.",
    "Our cat sleeps on the windowsill all afternoon.",
    "Restart the router if the connection keeps dropping.",
    "Heavy rain is expected over the weekend.",
]


def embed(graph, tokenizer, sentences):
    """One unit vector for each sentence: the mean over its tokens."""
    encodings = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(MAX_TOKENS))
    mask = np.array([encoding.attention_mask for encoding in encodings])
    ids = np.array([encoding.ids for encoding in encodings])
    (states,) = graph.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (states * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What should I cook tonight?")
    parser.add_argument("--sentences", type=Path, help="a text file with one sentence on each line")
    parser.add_argument("--model", default=f"hf://{REPOSITORY}/onnx/model.onnx")
    parser.add_argument("--tokenizer", help="the model's tokenizer.json")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(args.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    sentences = args.sentences.read_text("utf-8").splitlines() if args.sentences else SENTENCES
    with clika.load(args.model, args.device) as graph:
        scores = embed(graph, tokenizer, sentences) @ embed(graph, tokenizer, [args.question])[0]
    for index in np.argsort(-scores)[:5]:
        print(f"{scores[index]:6.3f}  {sentences[index]}")


if __name__ == "__main__":
    main()
