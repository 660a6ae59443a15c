"""The files of a model as people have them."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from support.language_models import END, VOCABULARY, write_companions, write_decoder, write_reciter
from support.model_files import write

from clika_core import ClikaError, Status
from clika_core.text import LanguageModel
from clika_core.text._folder import open_folder
from clika_core.text._settings import Settings
from clika_core.text._template import ChatTemplate

HELLO = [{"role": "user", "content": "é<"}]
#: Each token is followed by the next id.
SUCCESSORS = np.roll(np.eye(VOCABULARY, dtype=np.float32), 1, 1)


def continued(source, prompt="a", **options):
    with LanguageModel.open(source, threads=1, **options) as model:
        return "".join(token.text for token in model.generate(prompt, max_tokens=3))


def rendered(folder, **variables):
    opened = open_folder(folder, None)
    return ChatTemplate(opened, Settings(opened)).render(HELLO, variables)


@pytest.fixture
def variants(tmp_path):
    """As transformers.js lays them out."""
    for name, text in ("model", "abcd"), ("model_q4", "axyz"):
        write_reciter(tmp_path, text)
        (tmp_path / "onnx").mkdir(exist_ok=True)
        (tmp_path / "model.onnx").rename(tmp_path / "onnx" / f"{name}.onnx")
    return tmp_path


def test_file_chooses_among_variants(variants):
    assert continued(variants) == continued(variants / "onnx") == "bcd"
    assert continued(variants / "onnx/model_q4.onnx") == "xyz"
    assert {continued(variants, file=file) for file in ("onnx/model_q4.onnx", "model_q4.onnx", "q4")} == {"xyz"}
    with pytest.raises(ClikaError, match=r"no single file 'q8'.*onnx/model_q4\.onnx"):
        continued(variants, file="q8")


def test_only_the_needed_files_of_a_repository_are_downloaded(variants, monkeypatch):
    names, fetched = [path.relative_to(variants).as_posix() for path in variants.rglob("*.*")], set()
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    monkeypatch.setattr(huggingface_hub, "repo_info", lambda **_: listing)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repo_id, filename, **_: fetched.add(filename) or variants / filename
    )
    assert continued("hf://some/model", file="q4") == continued("hf://some/model/onnx/model_q4.onnx") == "xyz"
    assert fetched == set(names) - {"onnx/model.onnx"}


def test_the_folders_own_settings_are_the_defaults(tmp_path):
    write_reciter(tmp_path, "abcd")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [ord("c"), END]}), "utf-8-sig")
    assert continued(tmp_path) == "b"
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 1000, "top_k": null}')
    assert continued(tmp_path) != "bcd"


def test_ports_have_the_names_that_genai_config_gives(tmp_path):
    text = f"""(int32[b, n] ids, int32[b, p] old_0) => (float[b, n, {VOCABULARY}] scores, int32[b, t] new_0) {{
        new_0 = Concat<axis = 1>(old_0, ids)
        scores = Gather(table, ids) }}"""
    write(text, tmp_path / "net.onnx", table=SUCCESSORS)
    inputs, outputs = {"input_ids": "ids", "past_names": "old_%d"}, {"logits": "scores", "present_names": "new_%d"}
    config = {"model": {"decoder": {"filename": "net.onnx", "inputs": inputs, "outputs": outputs}}}
    (write_companions(tmp_path) / "genai_config.json").write_text(json.dumps(config))
    assert continued(tmp_path) == "bcd"


def test_a_merged_decoder_gets_one_token_at_a_time_in_its_branch_with_a_cache(tmp_path):
    text = f"""(int64[b, n] input_ids, int64[b, p] past_ids, bool[1] use_cache_branch, int64 num_logits_to_keep)
        => (float[b, k, {VOCABULARY}] logits, int64[b, t] present_ids) {{
        present_ids = Concat<axis = 1>(past_ids, input_ids)
        first = Slice(input_ids, zero, one, one)
        read = If(use_cache_branch)<
            then_branch = cached () => (int64[b, 1] a) {{ a = Identity(first) }},
            else_branch = whole () => (int64[b, n] c) {{ c = Identity(input_ids) }}>
        back = Mul(num_logits_to_keep, minus_one)
        kept = Slice(read, back, far, one)
        logits = Gather(table, kept) }}"""
    integers = {"zero": [0], "one": [1], "minus_one": [-1], "far": [2**62]}
    arrays = {name: np.array(value) for name, value in integers.items()}
    write(text, tmp_path / "decoder_model_merged.onnx", table=SUCCESSORS, **arrays)
    with LanguageModel.open(write_companions(tmp_path), threads=1) as model:
        replies = [model.generate("k" * 200 + last, max_tokens=3) for last in "axa"]
        assert ["".join(token.text for token in reply) for reply in replies] == ["bcd", "yz{", "bcd"]


def test_embeddings_may_be_a_file_of_their_own(tmp_path):
    size = VOCABULARY
    lookup = (
        f"(int64[b, n] input_ids) => (float[b, n, {size}] inputs_embeds) {{ inputs_embeds = Gather(t, input_ids) }}"
    )
    write(lookup, tmp_path / "embed_tokens.onnx", t=SUCCESSORS)
    text = f"""(float[b, n, {size}] inputs_embeds, float[b, p, {size}] past) => (float[b, n, {size}] logits,
        float[b, t, {size}] present) {{
        present = Concat<axis = 1>(past, inputs_embeds) logits = Relu(inputs_embeds) }}"""
    write(text, tmp_path / "decoder_model_merged.onnx")
    assert continued(write_companions(tmp_path)) == "bcd"


def test_a_model_without_a_cache_generates_only_if_it_was_exported_as_a_decoder(tmp_path):
    text = f"(int64[b, n] input_ids) => (float[b, n, {VOCABULARY}] logits) {{ logits = Gather(table, input_ids) }}"
    write(text, write_companions(tmp_path) / "model.onnx", table=SUCCESSORS)
    with pytest.raises(ClikaError, match=r"not a decoder.*no cache"):
        continued(tmp_path)
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    assert continued(tmp_path) == "bcd"


@pytest.mark.parametrize(
    ("damage", "status", "cause"),
    [
        (shutil.rmtree, Status.NOT_FOUND, "no folder"),
        (lambda folder: (folder / "model.onnx").unlink(), Status.NOT_FOUND, "no ONNX file"),
        (lambda folder: (folder / "tokenizer.json").unlink(), Status.NOT_FOUND, "no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), Status.INVALID_ARGUMENT, "tokenizer.json"),
        (lambda folder: (folder / "config.json").write_text("{"), Status.INVALID_ARGUMENT, "config.json"),
        (
            lambda folder: write("(float[1] x) => (float[1] y) { y = Relu(x) }", folder / "model.onnx"),
            Status.INVALID_ARGUMENT,
            "not a decoder",
        ),
    ],
)
def test_a_folder_that_cannot_serve_is_refused(tmp_path, damage, status, cause):
    damage(write_reciter(tmp_path / "model", "ab"))
    with pytest.raises(ClikaError, match=cause) as refusal:
        LanguageModel.open(tmp_path / "model")
    assert refusal.value.code is status


def test_templates_get_what_transformers_gives_them(tmp_path):
    assert rendered(write_decoder(tmp_path)) == "user: é<<end>assistant: "
    template = """{% for m in messages %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}{{ strftime_now('%%') }}{{ mood }}{{ add_generation_prompt }}"""
    (tmp_path / "chat_template.jinja").write_text(template, "utf-8-sig")
    assert rendered(tmp_path, mood="!") == '{"role": "user", "content": "é<"}%!True'


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('no users') }}", "no users"), ("{{ ''.__class__.__mro__ }}", "unsafe"), ("{% if", "Syntax")],
)
def test_a_template_that_fails_is_a_refusal(tmp_path, template, cause):
    (write_reciter(tmp_path, "ab") / "chat_template.jinja").write_text(template)
    with pytest.raises(ClikaError, match=cause):
        rendered(tmp_path)
