"""LanguageModel: a decoder with its tokenizer, template and settings."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from clika_core import ModelGraph
from clika_core.text._decoder import Decoder
from clika_core.text._errors import import_extra, invalid, not_found
from clika_core.text._folder import Folder, open_folder
from clika_core.text._reply import Reply
from clika_core.text._request import Request
from clika_core.text._sampling import Sampler, is_integer
from clika_core.text._scheduler import Scheduler
from clika_core.text._settings import Settings
from clika_core.text._template import ChatTemplate
from clika_core.text._writing import Writer

Stop = str | int | Iterable[str | int]


class LanguageModel:
    """A model that continues texts and chats. Get one from `open`.

    Any number of threads and tasks may use it at once, and their requests then share each step. A reply depends
    neither on the other requests nor on what was cached. After `close`, every use is FAILED_PRECONDITION.
    """

    def __init__(self, decoder: Decoder, settings: Settings, tokenizer: Any, template: ChatTemplate) -> None:
        self._decoder, self._tokenizer, self._template = decoder, tokenizer, template
        self._scheduler = Scheduler(decoder)
        self._recommended = settings.sampling
        added = tokenizer.added_tokens.items() if tokenizer else ()
        self._special_ids = {token.content: index for index, token in added if token.special}
        end = tokenizer.token_to_id(settings.special_tokens.get("eos_token", "")) if tokenizer else None
        self._end_ids = settings.end_ids | (set() if end is None else {int(end)})

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        device: Any = "cpu",
        *,
        file: str | os.PathLike[str] | None = None,
        tokenizer: bool = True,
        **compile_options: Any,
    ) -> LanguageModel:
        """Open a folder, `hf://ORG/REPO`, or an ONNX file in either. The other keywords are those of `clika.load`.

        `file` picks among a folder's ONNX files, by path, name or variant: "onnx/model_q4.onnx" or just "q4". From
        the Hub only the files that are needed are downloaded. With `tokenizer=False` none is needed: prompts are
        then lists of ids, and tokens have no text. A missing file is NOT_FOUND, and a model that is no decoder is
        INVALID_ARGUMENT.
        """
        folder = open_folder(source, file)
        settings = Settings(folder)
        compiled_tokenizer = _read_tokenizer(folder) if tokenizer else None
        template = ChatTemplate(folder, settings)
        return cls(Decoder(folder, settings, device, compile_options), settings, compiled_tokenizer, template)

    @property
    def graph(self) -> ModelGraph:
        """The decoder's graph."""
        return self._decoder.graph

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its reply may have together. None if the model's files do not say."""
        return self._decoder.context_length

    @property
    def vocabulary_size(self) -> int | None:
        """Token ids are below this. None if the model's files do not say."""
        return self._decoder.vocabulary_size

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat` can be used."""
        return self._template.exists

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: Stop | None = None,
    ) -> Reply:
        """Continue a string or a list of token ids, for at most `max_tokens` tokens and up to the end of the context.

        Sampling options that are left out are those that the model's files recommend; if they recommend none, or
        with `temperature=0`, the likeliest token is taken. `top_k=0` and `top_p=1` cut nothing. The same `seed`
        gives the same reply.

        The reply ends before the first of `stop`, which is never part of it. Strings end it in addition to the model's
        end tokens, ids end it in their place, and with `()` nothing does.

        A prompt that is empty or fills the context, and a bad option, are INVALID_ARGUMENT at once.
        """
        ids = self._checked(self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt)
        if max_tokens is not None and not (is_integer(max_tokens) and max_tokens >= 0):
            raise invalid(f"max_tokens must be an integer of at least 0, not {max_tokens!r}")
        room = (self.context_length or sys.maxsize) - len(ids)
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
        # Whoever cuts the choice wants a choice.
        options: dict[str, Any] = {} if top_k is None and top_p is None else {"temperature": 1.0}
        options |= self._recommended | {name: value for name, value in given.items() if value is not None}
        end_ids, stop_strings = self._stops(stop)
        sampler, writer = Sampler(ids, seed=seed, **options), Writer(self._tokenizer, ids, stop_strings)
        most_tokens = room if max_tokens is None else min(max_tokens, room)
        return Reply(self._scheduler, Request(ids, most_tokens, end_ids, sampler, writer))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, variables: Mapping[str, Any] | None = None, **options: Any
    ) -> Reply:
        """The assistant's next turn after messages such as `{"role": "user", "content": "Hi"}`.

        The model's chat template makes the prompt, and also gets `variables`, such as `tools` or `enable_thinking`.
        The other options are those of `generate`. A model without a template is FAILED_PRECONDITION.
        """
        prompt = self._template.render(messages, variables or {})
        return self.generate(self._encode(prompt, add_special_tokens=False), **options)

    def close(self) -> None:
        """End the running requests with an error, and release the model and its caches."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LanguageModel of {self._decoder.label}>"

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise invalid("this model was opened without a tokenizer, so a prompt must be a list of token ids")
        try:
            encoding = self._tokenizer.encode(
                text, add_special_tokens=add_special_tokens, padding=None, truncation=None
            )
        except Exception as error:  # The library raises plain exceptions.
            raise invalid(f"the prompt cannot be tokenized: {error}") from error
        return encoding.ids if text else []

    def _checked(self, prompt: Any) -> list[int]:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple | range) or not all(type(i) is int or is_integer(i) for i in ids):
            raise invalid(f"a prompt is a string or a list of token ids, not {prompt!r:.80}")
        if not ids:
            raise invalid("the prompt is empty")
        if self.context_length is not None and len(ids) >= self.context_length:
            context = f"the model's context of {self.context_length} tokens"
            raise invalid(f"the prompt has {len(ids)} tokens, which leaves no room for a reply in {context}")
        limit = self.vocabulary_size or 2**31
        if min(ids) < 0 or max(ids) >= limit:
            stranger = next(i for i in ids if not 0 <= i < limit)
            raise invalid(f"the prompt has the token id {stranger}, and the model's vocabulary is 0 to {limit - 1}")
        return list(map(int, ids))

    def _stops(self, stop: Stop | None) -> tuple[set[int], list[str]]:
        if stop is None:
            return self._end_ids, []
        stops: list[Any] = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
        if not all(is_integer(one) or (isinstance(one, str) and one) for one in stops):
            raise invalid(f"stop takes token ids and strings that are not empty, not {stop!r:.80}")
        ids, strings = {int(one) for one in stops if is_integer(one)}, [one for one in stops if isinstance(one, str)]
        if strings and not ids:
            ids |= self._end_ids
        # Special tokens have no text in a reply, so they are matched by id.
        ids |= {self._special_ids[one] for one in strings if one in self._special_ids}
        return ids, [one for one in strings if one not in self._special_ids]


def _read_tokenizer(folder: Folder) -> Any:
    tokenizers = import_extra("tokenizers", "text")
    if (text := folder.text("tokenizer.json")) is None:
        raise not_found(f"{folder.label} has no tokenizer.json: copy the one of the original model there")
    try:
        return tokenizers.Tokenizer.from_str(text).compile()
    except Exception as error:  # The library raises plain exceptions.
        raise invalid(f"the tokenizer.json of {folder.label} cannot be read: {error}") from error
