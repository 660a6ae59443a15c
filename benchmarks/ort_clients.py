"""Check that unmodified ONNX Runtime clients give the same results on clika_core.ort: python ort_clients.py [NAME ...]

In a virtual environment beside clika:
    pip install fastembed piper-tts magika rapidocr-onnxruntime faster-whisper nudenet matplotlib
    pip install optimum-onnx "sentence-transformers<6"
To see that they do not need the real package, move it out of the environment, and give `--onnxruntime FOLDER`:
    pip uninstall onnxruntime && pip install --no-deps --target FOLDER onnxruntime

Each client runs in a process of its own on each runtime. The exit status is 1 if one fails or is past its tolerance.
"""

import argparse
import concurrent.futures
import importlib.util
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

CLIENTS = {}
SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Inference should be fast, and it should be right."]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Client(NamedTuple):
    #: It returns what must be equal, and numbers that must be close.
    function: Callable
    tolerance: float
    #: Whether it runs in a spawned worker under the launcher, and not after `install()`.
    launched: bool


def client(tolerance, launched=False):
    return lambda function: CLIENTS.setdefault(function.__name__, Client(function, tolerance, launched)).function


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


@client(1e-4)
def optimum():
    """A text classifier, which Optimum exports from PyTorch and checks on the runtime first."""
    from optimum.onnxruntime import pipeline

    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    answers = [answer for ranking in classify(SENTENCES, top_k=None) for answer in ranking]
    return [answer["label"] for answer in answers], [answer["score"] for answer in answers]


@client(1e-4)
def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").encode(SENTENCES)
    return vectors.shape, vectors


@client(1e-4, launched=True)
def nudenet():
    """It finds the face in matplotlib's portrait of Grace Hopper."""
    from nudenet import NudeDetector

    portrait = Path(importlib.util.find_spec("matplotlib").origin).parent / "mpl-data/sample_data/grace_hopper.jpg"
    found = NudeDetector().detect(str(portrait))
    return [(part["class"], part["box"]) for part in found], [part["score"] for part in found]


def results_of(name):
    """Also whether the real package was imported."""
    exact, numbers = CLIENTS[name].function()
    files = [Path(vars(module).get("__file__") or "") for module in list(sys.modules.values()) if module is not None]
    is_real = any(file.name.startswith("onnxruntime_pybind11_state") and file.suffix != ".py" for file in files)
    return is_real, exact, np.asarray(numbers, np.float64)


def serve(name, way, path):
    """The process of one client."""
    if way == "install":
        import clika_core.ort

        clika_core.ort.install()
    if way == "launcher":
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results = pool.submit(results_of, name).result()
    else:
        results = results_of(name)
    Path(path).write_bytes(pickle.dumps(results))


def results_in_a_process(name, way, folder=None):
    launcher = ["-m", "clika_core.ort"] if way == "launcher" else []
    search_path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "results")
        command = [sys.executable, *launcher, __file__, "--serve", name, way, path]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"it failed ({way}):\n{done.stderr[-2000:]}")
        is_real, exact, numbers = pickle.loads(path.read_bytes())
    if is_real != (way == "reference"):
        raise RuntimeError(f"the real onnxruntime was {'' if is_real else 'not '}imported ({way})")
    return exact, numbers


def check(name, folder):
    way = "launcher" if CLIENTS[name].launched else "install"
    found, numbers = results_in_a_process(name, way)
    expected, reference = results_in_a_process(name, "reference", folder)
    if found != expected:
        return False, f"{found} in the place of {expected}"
    error = np.linalg.norm(numbers - reference) / np.linalg.norm(reference)
    return error <= CLIENTS[name].tolerance, f"relative error {error:.1e}, through {way}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CLIENTS))
    parser.add_argument("--onnxruntime", metavar="FOLDER", help="where the real package is, if it is not installed")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*arguments.serve)
    failures = 0
    for name in arguments.names:
        try:
            same, details = check(name, arguments.onnxruntime)
        except RuntimeError as error:
            same, details = False, str(error)
        print(f"{name:23}{'same' if same else 'DIFFERENT':11}{details}", flush=True)
        failures += not same
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
