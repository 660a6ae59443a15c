"""Check each family's greedy tokens against onnxruntime-genai: python families.py [NAME ...]

The models are decoders.py's. onnxruntime-genai reads the same tokens one by one, and must rank each at or next to its
top. The texts run past the sliding windows. Then a long prompt is continued alone, beside others and from a reused
prefix, which must all give the same tokens.
"""

import sys

import numpy as np
from compare import ZOO

from clika_core.text import LanguageModel

PROMPT, NEW, LONG_PROMPT = 24, 56, 200
WORST_RANK = 1


def ranks_in_genai(folder, prompt, tokens):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = og.Model(config)
    options = og.GeneratorParams(model)
    options.set_search_options(max_length=len(prompt) + len(tokens) + 1)
    generator, ranks = og.Generator(model, options), []
    generator.append_tokens(prompt)
    for token in tokens:
        logits = generator.get_logits().ravel()
        ranks.append(int((logits > logits[token]).sum()))
        generator.append_tokens([token])
    return ranks


def check(folder):
    rng = np.random.default_rng(0)
    prompt, long_prompt = (rng.integers(100, 49000, length).tolist() for length in (PROMPT, LONG_PROMPT))
    with LanguageModel.open(folder, threads=1) as model:

        def greedy(ids, count):
            return model.generate(ids, max_tokens=count, temperature=0, stop=())

        short, long = greedy(prompt, NEW), greedy(long_prompt, 8)
        beside_others = list(short), list(long)
        from_a_prefix = list(greedy(prompt, NEW)), list(greedy(long_prompt, 8))
    ranks = []
    for ids, tokens in zip((prompt, long_prompt), beside_others, strict=True):
        ranks += ranks_in_genai(folder, ids, [token.id for token in tokens])
    is_repeatable = beside_others == from_a_prefix
    print(f"{folder.name:14}{ranks.count(0)} of {len(ranks)} at the top, worst rank {max(ranks)}", end=", ")
    print("repeatable" if is_repeatable else "NOT REPEATABLE", flush=True)
    return is_repeatable and max(ranks) <= WORST_RANK


if __name__ == "__main__":
    folders = [ZOO / "decoders" / name for name in sys.argv[1:]] or sorted((ZOO / "decoders").iterdir())
    failures = [folder.name for folder in folders if not check(folder)]
    sys.exit(f"failed: {', '.join(failures)}" if failures else 0)
