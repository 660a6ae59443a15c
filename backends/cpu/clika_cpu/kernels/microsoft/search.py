"""Operators that generate whole sequences, by running the model in their subgraphs token after token."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from clika_core.backend import Array, Node, invalid
from clika_cpu.kernels.arguments import checked_shape, integer, require_choice, single
from clika_cpu.kernels.control_flow import Subgraph
from clika_cpu.kernels.microsoft import microsoft_kernel
from clika_cpu.kernels.microsoft.logit_rules import LogitRules, Timestamps
from clika_cpu.kernels.microsoft.search_models import DecoderOnly, EncoderDecoder, SearchModel
from clika_cpu.kernels.refusals import lacking, only_attributes
from clika_cpu.kernels.softmax import log_softmax, softmax

DECODER_ONLY, TEXT_TO_TEXT, WHISPER = range(3)
_WHISPER_TOKENS = "beginning_timestamp", "no_timestamps", "start_of_lm", "translate", "transcribe", "no_speech"


@attrs.frozen(kw_only=True)
class Search:
    """The attributes that the operators share."""

    decoder: Subgraph
    init_decoder: Subgraph | None = None
    encoder: Subgraph | None = None
    eos_token_id: int
    pad_token_id: int
    decoder_start_token_id: int = -1
    model_type: int = DECODER_ONLY
    no_repeat_ngram_size: int = 0
    vocab_size: int = -1

    def model(self, x: Array, mask: Array | None, prompt: Array | None, beams: int, max_length: int) -> SearchModel:
        require_choice("model_type", self.model_type, (DECODER_ONLY, TEXT_TO_TEXT, WHISPER))
        if self.model_type != DECODER_ONLY and (prompt is None or self.model_type == TEXT_TO_TEXT):
            prompt = np.full((len(x), 1), self.decoder_start_token_id, np.int32)
        begun = (x if self.model_type == DECODER_ONLY or prompt is None else prompt).shape[1]
        if beams < 1 or not 0 < begun < max_length:
            raise invalid(f"cannot extend {begun} tokens to a max_length of {max_length} with {beams} beams")
        checked_shape([len(x), beams, max_length], np.dtype(np.int32))
        if self.model_type == DECODER_ONLY:
            graphs = self.init_decoder or self.decoder, self.decoder
            return DecoderOnly(x, mask, self.pad_token_id, beams, max_length, graphs)
        if self.encoder is None or prompt is None:
            raise invalid(f"model_type {self.model_type} needs an encoder")
        if self.model_type == TEXT_TO_TEXT and mask is None:  # Only padding on the left is hidden.
            mask = np.logical_or.accumulate(x != self.pad_token_id, axis=1).astype(np.int32)
        mask = None if self.model_type == WHISPER else mask
        return EncoderDecoder(x, mask, prompt, beams, max_length, (self.encoder, self.decoder))

    def rules(self, min_length: Array | None, repetition_penalty: Array | None, **others: Any) -> LogitRules:
        return LogitRules(
            eos=self.eos_token_id,
            vocab_size=self.vocab_size,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            min_length=0 if min_length is None else integer("min_length", min_length),
            repetition_penalty=_number("repetition_penalty", repetition_penalty),
            **others,
        )


def _number(name: str, x: Array | None) -> float:
    return 1.0 if x is None else float(single(name, x))


def _search_kernel(*op_types: str, attributes: tuple[str, ...] = ()) -> Callable[..., Any]:
    def declines(node: Node) -> str | None:
        if any(output is not None for output in node.outputs[1 if node.op_type == "Sampling" else 3 :]):
            return "no support for the outputs filtered_logits, cross_qk and non_speech_probs"
        known = only_attributes(*attrs.fields_dict(Search), *attributes)
        return known(node) or lacking(inputs={13: "extra_decoding_ids"})(node)

    return microsoft_kernel(*op_types, declines=declines)


@_search_kernel("GreedySearch")
def greedy_search(
    ids: Array,
    max_length: Array,
    min_length: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
    **shared: Any,
) -> Array:
    search = Search(**shared)
    rules = search.rules(min_length, repetition_penalty, vocab_mask=vocab_mask, prefix_mask=prefix_mask)
    return _token_by_token(search, rules, ids, mask, integer("max_length", max_length), lambda x: x.argmax(axis=1))


@_search_kernel(
    "Sampling", attributes=("temperature", "top_p", "min_tokens_to_keep", "filter_value", "presence_penalty", "custom")
)
def sampling(
    ids: Array,
    max_length: Array,
    min_length: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
    presence_mask: Array | None = None,
    seed: Array | None = None,
    *,
    temperature: float = 1.0,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 0,
    filter_value: float = -1e20,
    presence_penalty: float = 0.0,
    custom: int = 0,
    **shared: Any,
) -> Array:
    search, draws = Search(**shared), _uniform_draws(0 if seed is None else integer("seed", seed))
    penalties = None if presence_mask is None else presence_mask * np.float32(presence_penalty)
    masks = {"vocab_mask": vocab_mask, "prefix_mask": prefix_mask, "presence_penalties": penalties}
    rules = search.rules(min_length, repetition_penalty, temperature=temperature, **masks)

    def drawn(scores: Array) -> Array:
        order = np.argsort(-scores, axis=1, kind="stable")
        shares = softmax(np.take_along_axis(scores, order, axis=1))
        ahead = shares.cumsum(axis=1) - shares
        is_cut = ahead > top_p if custom else ahead >= top_p
        is_cut[:, : 1 if custom else max(1, min_tokens_to_keep)] = False
        scores = np.where(np.take_along_axis(is_cut, order.argsort(axis=1), axis=1), filter_value, scores)
        totals = softmax(scores.astype(np.float64)).cumsum(axis=1)
        return np.array([np.searchsorted(row, next(draws) * row[-1], side="right") for row in totals])

    return _token_by_token(search, rules, ids, mask, integer("max_length", max_length), drawn)


def _uniform_draws(seed: int) -> Iterator[float]:
    """Park and Miller's generator, two numbers to a draw, so that a seed gives ONNX Runtime's text on Linux."""
    modulus = 2**31 - 1
    state = seed % modulus or 1
    while True:
        low = state * 16807 % modulus
        state = low * 16807 % modulus
        yield (low - 1 + (state - 1) * (modulus - 1)) / (modulus - 1) ** 2


def _token_by_token(
    search: Search, rules: LogitRules, ids: Array, mask: Array | None, length: int, choose: Callable[[Array], Array]
) -> Array:
    """Padding takes the place of the token that ends a sequence, and of all after it."""
    model = search.model(ids, mask, None, 1, length)
    begun, has_ended = model.prompt.shape[1], np.zeros(len(ids), bool)
    sequences = np.pad(model.prompt, [(0, 0), (0, length - begun)], constant_values=search.pad_token_id)
    for position in range(begun, length):
        so_far = sequences[:, :position]
        logits = model.start() if position == begun else model.advance(so_far, np.arange(len(ids)))
        tokens = choose(rules.applied(rules.trimmed(logits), so_far, is_first=position == begun))
        has_ended |= tokens == search.eos_token_id
        if has_ended.all():
            break
        sequences[~has_ended, position] = tokens[~has_ended]
    return sequences


@attrs.define
class Finished:
    """The best sequences that one entry of the batch has ended so far, the best first."""

    capacity: int
    length_penalty: float
    best: list[tuple[float, Array]] = attrs.Factory(list)
    is_final: bool = False

    def add(self, sequence: Array, log_probability: float) -> None:
        self.best.append((log_probability / len(sequence) ** self.length_penalty, sequence))
        self.best = sorted(self.best, key=lambda entry: -entry[0])[: self.capacity]

    def could_gain(self, length: int, log_probability: float) -> bool:
        return log_probability / length**self.length_penalty > self.best[-1][0]


@_search_kernel(
    "BeamSearch",
    "WhisperBeamSearch",
    attributes=("early_stopping", "decoder_output_cross_qk", *(f"{name}_token_id" for name in _WHISPER_TOKENS)),
)
def beam_search(
    x: Array,
    max_length: Array,
    min_length: Array | None,
    num_beams: Array,
    num_return_sequences: Array,
    length_penalty: Array | None = None,
    repetition_penalty: Array | None = None,
    vocab_mask: Array | None = None,
    prefix_mask: Array | None = None,
    mask: Array | None = None,
    prompt: Array | None = None,
    logits_processor: Array | None = None,
    cross_qk_layer_head: Array | None = None,  # this and the attribute below belong to the output cross_qk
    extra_decoding_ids: None = None,
    temperature: Array | None = None,
    *,
    decoder_output_cross_qk: int = 0,
    early_stopping: int = 0,
    num_outputs: int = 1,
    **shared: Any,
) -> tuple[Array, ...]:
    special = {name: shared.pop(f"{name}_token_id", -1) for name in _WHISPER_TOKENS}
    shared.setdefault("model_type", WHISPER if x.ndim == 3 else DECODER_ONLY)
    search = Search(**shared)
    length, beams = integer("max_length", max_length), integer("num_beams", num_beams)
    if not 0 < (returned := integer("num_return_sequences", num_return_sequences)) <= beams:
        raise invalid(f"num_return_sequences must be between 1 and the {beams} beams, found {returned}")
    wants_times = search.model_type == WHISPER and logits_processor is not None and logits_processor.item() == 1
    rules = search.rules(
        min_length,
        repetition_penalty,
        vocab_mask=vocab_mask,
        prefix_mask=prefix_mask,
        temperature=_number("temperature", temperature),
        timestamps=_timestamps(search, special) if wants_times else None,
    )
    model = search.model(x, mask, prompt, beams, length)
    sequences, begun = model.prompt, model.prompt.shape[1]
    entries = [Finished(beams, _number("length_penalty", length_penalty)) for _ in range(len(x))]
    # All beams begin alike, so only the first may branch.
    totals = np.tile(np.where(np.arange(beams), -1e9, 0), len(x)).astype(np.float32)
    origins, history = np.arange(len(sequences)), []
    for position in range(begun, length):
        logits = model.start() if position == begun else model.advance(sequences, origins)
        scores = rules.applied(log_softmax(rules.trimmed(logits)), sequences, is_first=position == begun)
        scores += totals[:, None]
        if num_outputs > 2:
            history.append(scores.reshape(len(x), beams, -1))
        origins, tokens, totals = _continuations(search, entries, scores, sequences, early_stopping)
        sequences = np.column_stack([sequences[origins], tokens])
        if all(entry.is_final for entry in entries):
            break
    for row, (sequence, total) in enumerate(zip(sequences, totals.tolist(), strict=True)):
        if not entries[row // beams].is_final:
            entries[row // beams].add(sequence, total)

    best = np.full((len(x), returned, length), search.pad_token_id, np.int32)
    best_scores = np.empty(best.shape[:2], np.float32)
    for index, place in np.ndindex(best_scores.shape):
        best_scores[index, place], sequence = entries[index].best[place]
        best[index, place, : len(sequence)] = sequence
    if num_outputs < 3:
        return best, best_scores
    return best, best_scores, np.pad(history, [(0, length - begun - len(history)), (0, 0), (0, 0), (0, 0)])


def _timestamps(search: Search, special: dict[str, int]) -> Timestamps:
    if special["beginning_timestamp"] < 1:
        raise invalid("timestamps need the attribute beginning_timestamp_token_id")
    return Timestamps(
        first=special["beginning_timestamp"],
        eos=search.eos_token_id,
        never=[special["no_timestamps"], special["start_of_lm"]],
        only_before_the_first=[search.decoder_start_token_id, special["translate"], special["transcribe"]],
    )


def _continuations(
    search: Search, entries: list[Finished], scores: Array, sequences: Array, early_stopping: int
) -> tuple[Array, Array, Array]:
    """For each beam the row that it continues, its new token and its score. Those that end go to `entries`."""
    beams, vocabulary = len(scores) // len(entries), scores.shape[1]
    origins, totals = np.arange(len(scores)), np.zeros(len(scores), np.float32)
    tokens = np.full(len(scores), search.pad_token_id, np.int32)
    for index, (entry, candidates) in enumerate(zip(entries, scores.reshape(len(entries), -1), strict=True)):
        if entry.is_final:
            continue
        # Each beam can end in one way, so twice their count leaves enough that go on.
        ranked = np.argsort(-candidates, kind="stable")[: 2 * beams]
        rows, choices = index * beams + ranked // vocabulary, ranked % vocabulary
        for rank in np.flatnonzero(choices[:beams] == search.eos_token_id):
            entry.add(sequences[rows[rank]], float(candidates[ranked[rank]]))
        going, own = np.flatnonzero(choices != search.eos_token_id)[:beams], slice(index * beams, (index + 1) * beams)
        origins[own], tokens[own], totals[own] = rows[going], choices[going], candidates[ranked[going]]
        if len(entry.best) == beams:
            entry.is_final = bool(early_stopping) or not entry.could_gain(sequences.shape[1], candidates[ranked[0]])
    return origins, tokens, totals
