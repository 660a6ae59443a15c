"""What each input and output of a decoder is for."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from clika_core import ClikaError, TensorSpec
from clika_core.text._errors import invalid

#: The inputs that a step can fill, by their usual names.
ROLES = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "token_type_ids",
    "use_cache_branch",
    "num_logits_to_keep",
    "logits_to_keep",
)
_GROWING_AXIS = re.compile("past|seq|len|total", re.IGNORECASE)


def no_decoder(label: str, reason: str) -> ClikaError:
    return invalid(f"{label} is not a decoder that generates text: {reason}")


class Ports:
    """`configured` has the model's own name for any role. `embedded` are the inputs that another graph computes."""

    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        configured: Mapping[str, str],
        embedded: Collection[str] = (),
    ) -> None:
        self.inputs = {spec.name: spec for spec in inputs}
        self.embedded = self.inputs.keys() & embedded
        self.roles = {role: self.inputs[name] for role in ROLES if (name := configured.get(role, role)) in self.inputs}
        #: For each input that is a cache, the output that holds its next value.
        self.carried = _carried_outputs([*self.inputs], [spec.name for spec in outputs], configured)
        #: The outputs of a run with a state.
        self.results = [spec for spec in outputs if spec.name not in self.carried.values()]
        self.logits = next((spec for spec in self.results if spec.name == configured.get("logits", "logits")), None)

    def obstacle(self, *, needs_cache: bool = True) -> str | None:
        """Why these are not the ports of a decoder that can generate."""
        known = {*self.carried, *(spec.name for spec in self.roles.values()), *self.embedded}
        if self.logits is None:
            return "it has no output 'logits'"
        if unknown := [name for name in self.inputs if name not in known]:
            return f"it has the input {unknown[0]!r}, which is neither tokens nor a cache"
        if "input_ids" not in self.roles and not self.embedded:
            return "it has no input 'input_ids'"
        if needs_cache and not self.carried:
            return "it has no cache of past keys and values"
        if (ids := self.roles.get("input_ids")) and ids.dims and max(ids.dims) > 1:
            return f"it was exported for one size only ({ids})"
        return None


def _carried_outputs(inputs: Sequence[str], outputs: Sequence[str], configured: Mapping[str, str]) -> dict[str, str]:
    carried = {}
    for name in inputs:
        guesses = [name.replace("past_key_values", "present"), name.replace("past", "present")]
        if layer := re.search(r"\d+", name):
            roles = (role for role, pattern in configured.items() if pattern.replace("%d", layer[0]) == name)
            patterns = (configured.get(role.replace("past", "present"), "") for role in roles)
            guesses[:0] = (pattern.replace("%d", layer[0]) for pattern in patterns)
        if output := next((guess for guess in guesses if guess in outputs), None):
            carried[name] = output
    return carried


def empty_cache(spec: TensorSpec, head_size: int | None) -> np.ndarray[Any, Any]:
    """The value of a cache before the first token of one text."""
    shape = []
    for axis, (size, name) in enumerate(zip(spec.dims or (), spec.dim_names, strict=True)):
        is_named_as_growing = bool(_GROWING_AXIS.search(name or ""))
        if size != TensorSpec.DYNAMIC_DIM:
            shape.append(size)
        elif "batch" in (name or "") or (axis == 0 and not is_named_as_growing):
            shape.append(1)
        elif is_named_as_growing or 0 not in shape:
            shape.append(0)
        elif head_size is not None:
            shape.append(head_size)
        else:
            raise invalid(f"the cache {spec} leaves its head size open, and no config.json beside the model gives it")
    return np.zeros(shape, spec.dtype)
