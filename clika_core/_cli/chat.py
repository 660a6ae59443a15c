"""`clika chat`."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import typer

from clika_core._cli.console import complain, say, say_part
from clika_core._cli.decoders import open_language_model
from clika_core._cli.options import ModelOrFolder, RuntimeOptions, Variant
from clika_core._errors import ClikaError, invalid
from clika_core.text import LanguageModel, Reply

Messages = list[dict[str, str]]

_option = functools.partial(typer.Option, rich_help_panel="Sampling (by default, what the model's files recommend)")


@attrs.frozen
class SamplingOptions:
    """The options of `LanguageModel.generate`."""

    max_tokens: Annotated[int | None, _option(min=0, help="The most tokens of a reply.")] = None
    temperature: Annotated[float | None, _option(min=0, help="0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, _option(min=0, help="Choose among this many likeliest tokens.")] = None
    top_p: Annotated[float | None, _option(min=0, max=1, help="Choose within this share of probability.")] = None
    repetition_penalty: Annotated[float | None, _option(help="Above 1, tokens that came are less likely.")] = None
    seed: Annotated[int | None, _option(help="The same seed gives the same reply.")] = None
    stop: Annotated[list[str] | None, _option(metavar="TEXT", help="End a reply before this. Repeatable.")] = None


def chat(
    source: ModelOrFolder,
    sampling: SamplingOptions,
    runtime: RuntimeOptions,
    prompt: Annotated[str | None, typer.Argument(help="Answer this and exit. A pipe does the same.")] = None,
    file: Variant = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    stats: Annotated[bool, typer.Option("--stats", help="Print tokens a second to standard error.")] = False,
) -> None:
    """Chat with a language model, or get its reply to one prompt.

    Example: `clika chat hf://HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"`
    """
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped_text()
    if prompt is not None and not prompt.strip():
        raise invalid("the prompt is empty")
    with open_language_model(source, file, runtime) as model:
        if not raw and not model.has_chat_template:
            complain("warning", "the model has no chat template, so it continues the text as it is")
        ask = functools.partial(_ask, model, sampling, raw or not model.has_chat_template)
        history = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            _converse(ask, history, stats)
        else:
            _show(ask([*history, {"role": "user", "content": prompt}]), [], stats)


def _piped_text() -> str:
    try:
        return sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise invalid(f"the standard input is not text: {error}") from error


def _ask(model: LanguageModel, sampling: SamplingOptions, raw: bool, messages: Messages) -> Reply:
    options: dict[str, Any] = attrs.asdict(sampling) | {"stop": sampling.stop or None}
    if raw:
        return model.generate("".join(message["content"] for message in messages), **options)
    return model.chat(messages, **options)


def _converse(ask: Callable[[Messages], Reply], opening: Messages, stats: bool) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` editing and a history)
    print("Ctrl-C stops a reply, /clear starts over, and /exit or Ctrl-D leaves.", file=sys.stderr)
    history = [*opening]
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = [*opening]
        elif line:
            question, parts = {"role": "user", "content": line}, list[str]()
            try:
                _show(ask([*history, question]), parts, stats)
            except KeyboardInterrupt:
                pass
            except ClikaError as error:
                complain("error", f"{error.message} (/clear starts over)")
                continue
            history += [question, {"role": "assistant", "content": "".join(parts)}]


def _read_line() -> str | None:
    try:
        return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        say()
        return None


def _show(reply: Reply, parts: list[str], stats: bool) -> None:
    """Print a reply as it comes. `parts` gets its text, even if it is interrupted."""
    times = [time.perf_counter()]
    try:
        for token in reply:
            times.append(time.perf_counter())
            parts.append(token.text)
            say_part(token.text)
    finally:
        reply.close()
        say_part("\n")
    if stats and parts:
        computed = reply.prompt_tokens - reply.reused_tokens
        line = f"prompt: {computed} new tokens, {computed / (times[1] - times[0]):,.1f} tokens/s"
        line += f"; reply: {len(parts)} token{'s' * (len(parts) > 1)}"
        if len(parts) > 1:
            line += f", {(len(parts) - 1) / (times[-1] - times[1]):,.1f} tokens/s"
        print(line, file=sys.stderr)
