"""The record that says all about one operator, built in or not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from clika_core._errors import invalid
from clika_core._plugins.kernels import Decline, Kernel

_FUSION_KINDS = ("map", "view", "reduce", "kernel")


@attrs.frozen(eq=False)
class Operator:
    """What an operator means. Give it to `register_operator`, or return it from the hook `clika_operators`.

    `compute(*inputs, **attributes)` takes numpy arrays, None for an omitted input, and the node's attributes as
    keyword-only parameters. It returns an array or a tuple of them, and never writes to an input. It is enough to
    run the operator on the CPU, also as another device's fallback.

    `shape(c, *facts, **attributes)` takes a `Context` and a `Fact` for each input. It returns `result(...)`, or an
    `Inferred` for several outputs. It lets the nodes after this one be planned ahead.

    `lower(b, *tensors, **resolved)` takes a `Builder`, a lazy `Tensor` for each input, and the keywords that `shape`
    gave to `result`. It returns a `Tensor` or a tuple of them. It lets the operator fuse with its neighbours on every
    backend that generates code, and needs `shape`.

    A record whose parts do not fit together is INVALID_ARGUMENT. See docs/adding-an-operator.md.
    """

    op_type: str
    #: Empty for ONNX's own. No ONNX schema is needed.
    domain: str = ""
    compute: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    shape: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    lower: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    #: Gives the reason for not lowering a node, or None. The node's attributes are the keywords that `shape` gave.
    declines: Decline | None = attrs.field(default=None, kw_only=True)
    #: What `lower` does, which affects speed only: "map" computes each element from those at the same place, "view"
    #: only moves elements, "reduce" reduces, and "kernel" stores its inputs, as a matrix product does.
    fuses_as: str = attrs.field(default="map", kw_only=True)
    #: By version of the domain's opset, a function that edits a `Rewrite` of a node of any older version.
    #: The functions run from the lowest version up, so that `compute` and `shape` see only the newest form.
    upgrades: Mapping[int, Callable[..., None]] = attrs.field(factory=dict, kw_only=True)
    #: Whether equal inputs always give equal results, so that a node with constant inputs may be computed once, at
    #: load. By default only an operator with `lower` is taken to be pure.
    pure: bool = attrs.field(default=attrs.Factory(lambda self: self.lower is not None, takes_self=True), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.op_type, str) and self.op_type and isinstance(self.domain, str)):
            raise invalid(f"an operator needs a name and a domain as strings, not {self.op_type!r}, {self.domain!r}")
        if self.domain == "ai.onnx":  # The other spelling of ONNX's own domain.
            object.__setattr__(self, "domain", "")
        if problem := self._problem():
            raise invalid(f"operator {self.name}: {problem}")

    @property
    def name(self) -> str:
        """As `Node.operator` spells it: the type, after its domain unless that is ONNX's own."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @functools.cached_property
    def kernel(self) -> Kernel | None:
        """`compute` as a kernel of the CPU."""
        return self._as_kernel(self.compute, family="numpy")

    @functools.cached_property
    def rule(self) -> Kernel | None:
        """`shape` in the form of a kernel, which binds it to a node's attributes."""
        return self._as_kernel(self.shape)

    @functools.cached_property
    def lowering(self) -> Kernel | None:
        """`lower` in the form of a `Lowerer`'s extra lowerings."""
        return self._as_kernel(self.lower, declines=self.declines, family=self.fuses_as)

    def _as_kernel(self, function: Callable[..., Any] | None, **fields: Any) -> Kernel | None:
        return None if function is None else Kernel(self.op_type, function, self.domain, **fields)

    def _problem(self) -> str | None:
        for field in ("compute", "shape", "lower", "declines"):
            if (function := getattr(self, field)) is not None and not callable(function):
                return f"`{field}` must be a function, found {type(function).__name__}"
        is_mapping = isinstance(self.upgrades, Mapping)
        if not is_mapping or not all(isinstance(version, int) and callable(f) for version, f in self.upgrades.items()):
            return "`upgrades` must map opset versions to functions"
        if self.lower is not None and self.shape is None:
            return "`lower` needs `shape`, because generated code must know its outputs' types and shapes"
        if self.declines is not None and self.lower is None:
            return "`declines` needs `lower`, whose nodes it declines"
        if self.compute is None and self.shape is None and not self.upgrades:
            return "it needs `compute`, or at least `shape` or `upgrades`"
        if self.fuses_as not in _FUSION_KINDS:
            return f"`fuses_as` must be one of {', '.join(_FUSION_KINDS)}, found {self.fuses_as!r}"
        return None
