"""What a folder's configuration files say about a model, whichever exporter wrote them."""

from collections.abc import Mapping
from typing import Any

from clika_core.text._folder import Folder

#: transformers writes a huge number where a tokenizer has no limit.
_NO_LIMIT = 10**9


class Settings:
    """Each fact comes from the most specific file that has it, and is None if none has."""

    def __init__(self, folder: Folder) -> None:
        config, genai = folder.json("config.json"), folder.json("genai_config.json")
        self.tokenizer = folder.json("tokenizer_config.json")
        self._model = config | (config.get("text_config") or {})
        self._genai = genai.get("model", {})
        self._decoder = self._genai.get("decoder", {})
        self._generation = _without_nulls(genai.get("search", {})) | _without_nulls(
            folder.json("generation_config.json")
        )
        self._special_tokens = folder.json("special_tokens_map.json")

    @property
    def port_names(self) -> dict[str, str]:
        """onnxruntime-genai's name for each role, such as "input_ids". A cache's has %d for the layer."""
        return self._decoder.get("inputs", {}) | self._decoder.get("outputs", {})

    @property
    def context_length(self) -> int | None:
        lengths = [self._genai.get("context_length")]
        lengths += map(self._model.get, ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"))
        lengths.append(self.tokenizer.get("model_max_length"))
        return next((int(n) for n in lengths if isinstance(n, int | float) and 0 < n < _NO_LIMIT), None)

    @property
    def head_size(self) -> int | None:
        width = self._model.get("hidden_size") or self._model.get("n_embd")
        heads = self._model.get("num_attention_heads") or self._model.get("n_head")
        derived = width // heads if width and heads else None
        return self._decoder.get("head_size") or self._model.get("head_dim") or derived

    @property
    def vocabulary_size(self) -> int | None:
        return self._genai.get("vocab_size") or self._model.get("vocab_size")

    @property
    def is_causal(self) -> bool:
        """Whether it was exported as a model that continues a text."""
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in self._model.get("architectures") or ())

    @property
    def end_ids(self) -> set[int]:
        """A chat model often ends a turn with a token that only one of the files lists, so all count."""
        listed = (source.get("eos_token_id") for source in (self._generation, self._genai, self._model))
        return {i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)}

    @property
    def special_tokens(self) -> dict[str, str]:
        """By the names that chat templates use, such as "bos_token"."""
        entries = self._special_tokens | _without_nulls(self.tokenizer)
        texts = {key: entry.get("content") if isinstance(entry, dict) else entry for key, entry in entries.items()}
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    @property
    def sampling(self) -> dict[str, Any]:
        """The options that the model's authors recommend. As in transformers, most count only with `do_sample`."""
        if not self._generation.get("do_sample"):
            return {key: value for key, value in self._generation.items() if key == "repetition_penalty"}
        keys = ("temperature", "top_k", "top_p", "repetition_penalty")
        return {"temperature": 1.0} | {key: value for key, value in self._generation.items() if key in keys}


def _without_nulls(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
