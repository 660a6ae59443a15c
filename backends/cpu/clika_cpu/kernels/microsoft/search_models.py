"""Feeds the subgraphs of a search operator, by the conventions of ONNX Runtime's convert_generation.

Inputs are told apart by their places, types and ranks, since loading renames those that two subgraphs share.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from clika_core import TensorSpec
from clika_core.backend import Array, invalid
from clika_cpu.kernels.control_flow import Subgraph


class SearchModel(Protocol):
    """A model with its caches. Every array has a row for each beam of each entry of the batch."""

    prompt: Array

    def start(self) -> Array:
        """The logits of the token after the prompt."""

    def advance(self, sequences: Array, origins: Array) -> Array:
        """The logits of the token after `sequences`, which continue the earlier rows `origins` by one token."""


class _Decoder:
    """Calls a decoder, and keeps its caches of the tokens so far."""

    def __init__(self, graph: Subgraph, beams: int, max_length: int, *, row_axis: int) -> None:
        self.graph, self.beams, self.max_length, self.row_axis = graph, beams, max_length, row_axis
        self.caches: list[Array] = []

    def begin_empty(self, specs: Sequence[TensorSpec], rows: int) -> None:
        if not all(spec.dims and len(spec.dims) > 3 and min(spec.dims[-3], spec.dims[-1]) > 0 for spec in specs):
            raise invalid("the decoder must declare the count and the size of its caches' heads")
        shapes = [(*[2] * self.row_axis, rows, spec.dims[-3], 0, spec.dims[-1]) for spec in specs if spec.dims]
        self.begin([np.zeros(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)])

    def begin(self, caches: list[Array]) -> None:
        if self.graph.input_specs[-1].dtype == np.int32:  # It is told how much of a full-length buffer is in use.
            caches = [np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, self.max_length - x.shape[-2]), (0, 0)]) for x in caches]
        self.caches = caches

    def follow(self, origins: Array) -> None:
        if self.beams > 1:
            self.caches = [cache.take(origins, self.row_axis) for cache in self.caches]

    def run(self, before: Sequence[Array], after: Sequence[Array], cached: int, graph: Subgraph | None = None) -> Array:
        """`before` and `after` are the inputs around the caches, which hold `cached` tokens."""
        # `follow` has moved the caches with their beams, so each beam reads its own.
        own_beams = np.arange(self.beams)[:, None] + np.zeros((len(before[0]) // self.beams, 1, self.max_length))
        extras = [np.array(x, np.int32) for x in ([cached], [self.beams], own_beams)]
        graph = graph or self.graph
        logits, *states = graph(*[*before, *self.caches, *after, *extras][: len(graph.input_specs)])
        self.caches = states[: len(self.caches)]
        return logits[:, -1]


class DecoderOnly:
    """As GPT-2: the inputs are tokens, positions and a mask, then a cache of keys on values for each layer."""

    def __init__(
        self, ids: Array, mask: Array | None, pad: int, beams: int, max_length: int, graphs: tuple[Subgraph, Subgraph]
    ) -> None:
        self._first_graph, graph = graphs
        self._decoder = _Decoder(graph, beams, max_length, row_axis=1)
        self.prompt = ids.repeat(beams, axis=0)
        self._is_token = self.prompt != pad
        self._mask = (self._is_token if mask is None else mask.repeat(beams, axis=0)).astype(np.int32)
        self._decoder.begin_empty(graph.input_specs[3 : 2 + len(graph.output_specs)], len(self.prompt))

    def start(self) -> Array:
        positions = np.where(self._is_token, self._is_token.cumsum(axis=1) - 1, 0).astype(np.int32)
        return self._decoder.run([self.prompt, positions, self._mask], [], 0, self._first_graph)

    def advance(self, sequences: Array, origins: Array) -> Array:
        added = sequences.shape[1] - self.prompt.shape[1]
        positions = self._is_token.sum(axis=1, keepdims=True, dtype=np.int32) + (added - 1)
        mask = np.pad(self._mask, [(0, 0), (0, added)], constant_values=1)
        self._decoder.follow(origins)
        return self._decoder.run([sequences[:, -1:], positions, mask], [], sequences.shape[1] - 1)


class EncoderDecoder:
    """As T5 and Whisper. The encoder gives the caches of cross attention, and in older files the first logits too."""

    def __init__(
        self,
        source: Array,
        mask: Array | None,
        prompt: Array,
        beams: int,
        max_length: int,
        graphs: tuple[Subgraph, Subgraph],
    ) -> None:
        encoder, graph = graphs
        self._decoder = _Decoder(graph, beams, max_length, row_axis=0)
        inputs = [source, prompt] if mask is None else [source, mask, prompt]
        takes_first_step = len(encoder.input_specs) == len(inputs)
        results = [x.repeat(beams, axis=0) for x in encoder(*inputs[: len(encoder.input_specs)])]
        *sources, self.prompt = (x.repeat(beams, axis=0) for x in inputs)
        self._first_logits = results[0] if takes_first_step else None
        if takes_first_step:
            caches = results[2:]
            self._cross = caches[len(caches) // 2 :]
            self._decoder.begin(caches[: len(caches) // 2])
        else:
            self._cross = results
            self._decoder.begin_empty(graph.output_specs[1 : 1 + len(results)], len(self.prompt))
        # Between its tokens and its caches a decoder may take the source, the mask and the encoded source.
        wanted = list(itertools.takewhile(lambda spec: len(spec.dims or ()) < 4, graph.input_specs[1:]))
        integers = sum(spec.dtype == np.int32 for spec in wanted)
        self._context = sources[len(sources) - integers :]
        if takes_first_step and len(wanted) > integers:
            self._context.append(results[1])
        self._takes_one_token = (graph.input_specs[0].dims or ())[1:] == (1,)

    def start(self) -> Array:
        if self._first_logits is not None:
            return self._first_logits[:, -1]
        return self._decoder.run([self.prompt, *self._context], self._cross, 0)

    def advance(self, sequences: Array, origins: Array) -> Array:
        self._decoder.follow(origins)
        tokens = sequences[:, -1:] if self._takes_one_token else sequences
        return self._decoder.run([tokens, *self._context], self._cross, sequences.shape[1] - 1)
