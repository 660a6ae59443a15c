import io
import os

import pytest
from support.language_models import CONTEXT, VOCABULARY, write_decoder, write_reciter


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_chat_answers_an_argument_or_a_pipe(cli, monkeypatch):
    write_reciter("model", " Hi\tyou\x1b")
    assert cli("chat", "model", "Hello", "--stats") == "Hi\tyou\\x1b\n"
    assert "reply: 7 tokens" in cli.stderr and "tokens/s" in cli.stderr
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert cli("chat", "model", "--raw", "--stop", "u") == "o\n"
    assert "empty" in cli.refusal("chat", "model")


def test_chat_keeps_the_turns_of_a_conversation(cli, monkeypatch):
    write_reciter("model", " Hi")
    monkeypatch.setattr("sys.stdin", Terminal(f"{'a' * 100}\n{'b' * CONTEXT}\nc\n/clear\nc\n"))
    assert cli("chat", "model", "--stats") == "> Hi\n> > Hi\n> > Hi\n> \n"
    _, first, refusal, second, after_clearing = cli.stderr.splitlines()
    assert first.startswith("prompt: 118 new") and "context" in refusal
    assert second.startswith("prompt: 20 new") and after_clearing.startswith("prompt: 19 new")


@pytest.mark.parametrize("source", ["model", "model/model.onnx"])
def test_bench_and_inspect_need_no_flags(cli, source):
    write_decoder("model", "hybrid")
    assert cli.json("bench", source, "--seconds", 0)["generation"]["tokens_per_second"] > 0
    assert "tokens/s" in cli("bench", source, "--seconds", 0)
    facts = cli.json("inspect", source)["decoder"]
    assert (facts["vocabulary_size"], facts["context_length"]) == (VOCABULARY, CONTEXT)
    assert (facts["cache_bytes_per_token"], facts["fixed_state_bytes"]) == (2 * 32 * 4, 32 * 2 * 4)
    assert "256 B for each token" in cli("inspect", source)


@pytest.mark.parametrize("form", ["int4", "int8-dynamic"])
def test_a_quantized_folder_can_chat(cli, form):
    write_decoder("model", "optimum", "onnx/model.onnx")
    report = cli.json("quantize", "model", "small", "--to", form, "--seconds", 0)
    assert report[form]["parameter_bytes"] < report["original"]["parameter_bytes"]
    assert sorted(os.listdir("small")) == ["config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json"]
    cli("chat", "small", "Hi", "--max-tokens", 3, "--stats")
    assert "reply: 3 tokens" in cli.stderr
    assert "exists" in cli.refusal("quantize", "model", "model")
