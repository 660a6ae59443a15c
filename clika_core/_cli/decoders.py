"""What the commands know of language models: finding one in a folder, describing, timing and copying it."""

import functools
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clika_core._cli.console import size, working
from clika_core._cli.options import RuntimeOptions
from clika_core._errors import invalid
from clika_core._frontend.files.reading import is_pipe
from clika_core._frontend.files.sources import file_error
from clika_core._onnx_model import OnnxModel
from clika_core._runtime.model_graph import ModelGraph
from clika_core.text import LanguageModel
from clika_core.text._decoder import Piece, filled, first_values
from clika_core.text._folder import is_folder, open_folder
from clika_core.text._ports import Ports, no_decoder
from clika_core.text._settings import Settings
from clika_core.text._template import ChatTemplate

_PROMPT_TOKENS, _NEW_TOKENS = 128, 32
_CHECKED_TOKENS = 16
#: The ids of random prompts are below this if the vocabulary's size is unknown.
_SMALL_VOCABULARY = 256


def model_file(source: str, file: str | None) -> str:
    """The source itself, or for a folder its chosen ONNX file."""
    if not is_folder(source):
        if file is not None:
            raise invalid(f"--file chooses among the files of a folder, and {source} is none")
        return source
    folder = open_folder(source, file)
    return folder.source(folder.model)


def is_decoder(source: str, path: str, model: OnnxModel) -> bool:
    """A file must show it by its inputs and outputs. In a folder, the other files count too."""
    if path == source:
        return not is_pipe(path) and Ports(model.inputs(), model.outputs(), {}).obstacle() is None
    folder = open_folder(path, None)
    settings, embedded = Settings(folder), ("inputs_embeds", "per_layer_inputs") if folder.embedder() else ()
    ports = Ports(model.inputs(), model.outputs(), settings.port_names, embedded)
    return ports.obstacle(needs_cache=not settings.is_causal) is None


def open_language_model(source: str, file: str | None, runtime: RuntimeOptions, **more: Any) -> LanguageModel:
    with working("Loading"):
        options = runtime.compile_options() | more
        return LanguageModel.open(source, runtime.device, file=file, optimize=runtime.optimize, **options)


def time_generation(model: LanguageModel, seconds: float, seed: int) -> tuple[int, list[float], list[float]]:
    """The length of the prompts, the time of each, and the time of each token after them."""
    context, rng = model.context_length or _PROMPT_TOKENS + _NEW_TOKENS, np.random.default_rng(seed)
    length = min(_PROMPT_TOKENS, context - min(_NEW_TOKENS, context // 2))

    def one_reply() -> list[float]:
        prompt, start = rng.integers(model.vocabulary_size or _SMALL_VOCABULARY, size=length), time.perf_counter()
        reply = model.generate(prompt.tolist(), max_tokens=_NEW_TOKENS, temperature=0, stop=())
        return np.diff([start, *(time.perf_counter() for _ in reply)]).tolist()

    with working("Timing"):
        one_reply()  # The first compiles.
        end, replies = time.perf_counter() + seconds, [one_reply()]
        while time.perf_counter() < end:
            replies.append(one_reply())
    return length, [reply[0] for reply in replies], [step for reply in replies for step in reply[1:]]


def describe(path: str, graph: ModelGraph) -> dict[str, Any]:
    folder = open_folder(path, None)
    settings = Settings(folder)
    ports = Ports(graph.inputs(), graph.outputs(), settings.port_names)
    width = ((ports.logits and ports.logits.dims) or [-1])[-1]
    nodes = [node for inner in graph.model.graphs() for node in inner]
    bits = Counter(node.attributes.get_int("bits", 4) for node in nodes if node.op_type == "MatMulNBits")
    facts = {
        "file": folder.model,
        "layers": len({layer[0] for name in ports.carried if (layer := re.search(r"\d+", name))}) or None,
        "vocabulary_size": width if width > 0 else settings.vocabulary_size,
        "context_length": settings.context_length,
        "expert_layers": sum(node.op_type in ("MoE", "QMoE") for node in nodes),
        "products_by_bits": {str(width): count for width, count in sorted(bits.items())},
        "end_tokens": sorted(settings.end_ids),
        "has_tokenizer": "tokenizer.json" in folder.companions(),
        "has_chat_template": ChatTemplate(folder, settings).exists,
    }
    if graph.is_finalized and ports.carried:
        with graph.new_state(ports.carried, first_values(graph, ports, settings)) as state:
            caches = [state[name] for name in ports.carried]
        growing = [cache for cache in caches if not cache.size]
        facts["cache_bytes_per_token"] = sum(int(np.prod(np.maximum(x.shape, 1))) * x.itemsize for x in growing)
        facts["fixed_state_bytes"] = sum(cache.nbytes for cache in caches)
    return facts


def description_rows(facts: Mapping[str, Any]) -> list[tuple[str, object]]:
    bits = ", ".join(f"{count} of {width} bits" for width, count in facts["products_by_bits"].items())
    rows = {
        "file": facts["file"],
        "layers": facts["layers"],
        "layers with experts": facts["expert_layers"],
        "vocabulary": facts["vocabulary_size"] and f"{facts['vocabulary_size']:,} tokens",
        "context": facts["context_length"] and f"{facts['context_length']:,} tokens",
        "cache": facts.get("cache_bytes_per_token") and f"{size(facts['cache_bytes_per_token'])} for each token",
        "recurrent state": facts.get("fixed_state_bytes") and size(facts["fixed_state_bytes"]),
        "quantized products": bits,
        "end tokens": ", ".join(map(str, facts["end_tokens"])),
        "tokenizer": "yes" if facts["has_tokenizer"] else "missing",
        "chat template": "yes" if facts["has_chat_template"] else "none",
    }
    return [(name, value) for name, value in rows.items() if value]


def by_layer(ports: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """One row for the names and types that differ only in a layer's number."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, kind in ports:
        groups.setdefault((re.sub(r"\d+", "*", name), kind), []).append(name)
    return [(f"{form} ({len(own)})" if own[1:] else own[0], kind) for (form, kind), own in groups.items()]


def prompt_runners(
    path: str, graphs: Mapping[str, ModelGraph], seed: int
) -> tuple[str, list[str], list[dict[str, Callable[[], list[Any]]]]]:
    """Runs of one random prompt on versions of a decoder: a description, the outputs' names, and the calls."""
    settings, first = Settings(open_folder(path, None)), next(iter(graphs.values()))
    ports = Ports(first.inputs(), first.outputs(), settings.port_names)
    if obstacle := ports.obstacle(needs_cache=False):
        raise no_decoder(path, f"{obstacle}; give samples of its inputs")
    count = max(((ports.roles["input_ids"].dims or [-1])[-1]), 0) or _CHECKED_TOKENS
    width = ((ports.logits and ports.logits.dims) or [-1])[-1]
    ids = np.random.default_rng(seed).integers(width if width > 0 else _SMALL_VOCABULARY, size=count).tolist()
    feeds = {spec.name: filled(role, spec, Piece(ids, 0, None)) for role, spec in ports.roles.items()}

    def run(graph: ModelGraph) -> list[Any]:
        state = graph.new_state(ports.carried, first_values(graph, ports, settings)) if ports.carried else None
        return graph.run(feeds, state=state)

    runners: dict[str, Callable[[], list[Any]]] = {name: functools.partial(run, g) for name, g in graphs.items()}
    return f"a random prompt of {count} tokens", [spec.name for spec in ports.results], [runners]


def check_target_folder(target: Path) -> None:
    """Saving replaces a folder's model and configuration, which may be the only copy of the original."""
    folder = target.expanduser()
    if os.path.exists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise invalid(f"{target} exists: name a new or empty folder, or a file that ends in .onnx")


def save_folder(path: str, model: OnnxModel, target: Path) -> None:
    """Save the model as model.onnx, beside copies of the companions of the file at `path`."""
    folder, target = open_folder(path, None), target.expanduser()
    texts = {name: folder.text(name) or "" for name in folder.companions()}
    if "decoder" in (genai := folder.json("genai_config.json")).get("model", {}):
        genai["model"]["decoder"]["filename"] = "model.onnx"
        texts["genai_config.json"] = json.dumps(genai, indent=4)
    try:
        target.mkdir(parents=True, exist_ok=True)
        model.save(target / "model.onnx")
        for name, text in texts.items():
            (target / name).write_text(text, "utf-8")
    except OSError as error:
        raise file_error(f"cannot save to {target}", error) from error
