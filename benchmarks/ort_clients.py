"""Check that unmodified ONNX Runtime clients give the same results on clika_core.ort: python ort_clients.py [NAME ...]

In a virtual environment beside clika: pip install fastembed piper-tts magika rapidocr-onnxruntime faster-whisper
Each client runs in a process of its own on each runtime. The exit status is 1 if one fails or is past its tolerance.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

CLIENTS = {}
SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Inference should be fast, and it should be right."]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def client(tolerance):
    """Register a function that returns (what must be equal, numbers that must be close)."""
    return lambda function: CLIENTS.setdefault(function.__name__, (function, tolerance))[0]


@client(1e-4)
def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    files = ["onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
    folder = [Path(hf_hub_download(name, file)) for file in files][-1].parent
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    vectors = np.array(list(TextEmbedding(name, specific_model_path=str(folder)).embed(SENTENCES)))
    return vectors.shape, vectors


@client(2e-3)
def piper():
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    chunks = voice.synthesize(" ".join(SENTENCES), SynthesisConfig(noise_scale=0, noise_w_scale=0))
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return audio.shape, audio


@client(1e-4)
def magika():
    import magika

    contents = [Path(__file__).read_bytes(), b'{"name": "clika", "sizes": [1, 2, 3]}\n' * 20, b"a,b,c\n1,2,3\n" * 50]
    results = list(map(magika.Magika().identify_bytes, contents))
    return [str(result.output.label) for result in results], [result.score for result in results]


@client(1e-3)
def rapidocr():
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (900, 160), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(SENTENCES), "black", spacing=30, font_size=32)
    lines, _ = RapidOCR()(np.asarray(page))
    return [(box, text) for box, text, _ in lines], [score for _, _, score in lines]


@client(1e-4)
def faster_whisper():
    """Its voice detector, on a tone that comes and goes."""
    from faster_whisper.vad import get_vad_model

    seconds = np.arange(512 * 100) / 16_000
    voice = sum(np.sin(2 * np.pi * 140 * k * seconds * (1 + 0.03 * seconds)) / k for k in range(1, 12))
    chances = get_vad_model()((0.2 * voice * np.sin(6 * seconds).clip(0)).astype(np.float32))
    return chances.shape, chances


def results_of(name, on_clika):
    if on_clika:
        import clika_core.ort

        clika_core.ort.install()
    exact, numbers = CLIENTS[name][0]()
    files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    if any("onnxruntime" in Path(file).parts for file in files) == on_clika:
        raise RuntimeError(f"the real onnxruntime was {'' if on_clika else 'not '}imported")
    return exact, np.asarray(numbers, np.float64)


def check(name):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        (expected, reference), (found, numbers) = pool.map(functools.partial(results_of, name), [False, True])
    if found != expected:
        return False, f"{found} in the place of {expected}"
    error = np.linalg.norm(numbers - reference) / np.linalg.norm(reference)
    return error <= CLIENTS[name][1], f"relative error {error:.1e}"


def main(names):
    failures = 0
    for name in names or CLIENTS:
        try:
            same, details = check(name)
        except Exception as error:
            same, details = False, f"{type(error).__name__}: {error}"
        print(f"{name:16}{'same' if same else 'DIFFERENT':11}{details}", flush=True)
        failures += not same
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
