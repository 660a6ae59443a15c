"""Continue several texts at once. Their requests share each step of the model.

The model is a folder from onnxruntime-genai's builder, Optimum or transformers.js.

pip install ".[hub,text]"
python examples/generate_text.py hf://HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" "Once upon a time"
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from clika_core.text import LanguageModel


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or hf://ORG/REPO")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    with LanguageModel.open(args.model, args.device) as model, ThreadPoolExecutor(len(args.prompts)) as pool:

        def continued(prompt):
            return prompt + "".join(token.text for token in model.generate(prompt, max_tokens=args.tokens))

        for text in pool.map(continued, args.prompts):
            print(text)


if __name__ == "__main__":
    main()
