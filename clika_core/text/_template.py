"""Chat templates, rendered in Jinja's sandbox with what transformers gives them."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from clika_core import ClikaError, Status
from clika_core.text._errors import import_extra, invalid
from clika_core.text._folder import Folder
from clika_core.text._settings import Settings

#: A block that only marks the assistant's part for training. Jinja's own `with` prints its body just the same.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatTemplate:
    """A model's template, or its several named ones."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        found = folder.text("chat_template.jinja") or settings.tokenizer.get("chat_template")
        found = found or folder.json("chat_template.json").get("chat_template") or []
        self._sources = {"default": found} if isinstance(found, str) else {t["name"]: t["template"] for t in found}
        self._label, self._special_tokens = folder.label, settings.special_tokens

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """The text of a chat, up to the point where the assistant speaks."""
        if not isinstance(messages, list | tuple) or not messages:
            raise invalid("messages must be a list of at least one {'role': ..., 'content': ...}")
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & {*message}:
                raise invalid(f"a message is a dict with a role and a content, unlike {message!r:.80}")
        if not self.exists:
            raise ClikaError(Status.FAILED_PRECONDITION, f"{self._label} has no chat template: use generate")
        source = (variables.get("tools") and self._sources.get("tool_use")) or self._sources["default"]
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens}
        try:
            return _compiled(source).render({**defaults, **variables, "messages": list(messages)})
        except ClikaError:
            raise
        except Exception as error:
            raise invalid(f"the chat template of {self._label} failed: {type(error).__name__}: {error}") from error


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    sandbox = import_extra("jinja2.sandbox", "text").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise invalid(f"the chat template refuses these messages: {message}")


def _format_now(form: str) -> str:
    return datetime.datetime.now().strftime(form)
