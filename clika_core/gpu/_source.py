"""The C printer: statements, loops, addresses and expressions of one kernel."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from clika_core.gpu import _scalars
from clika_core.gpu._scalars import c_type
from clika_core.gpu._steps import FAULT, Launch
from clika_core.gpu._target import Target
from clika_core.loops import Buffer, Dim, Expr, Store, Strides, Sym, View, dims


class Source:
    """One kernel as it is written. Its text names no buffer and no symbol, so equal kernels are equal strings."""

    def __init__(self, target: Target, name: str, threads: int | None = None) -> None:
        self.target, self.name = target, name
        self.threads = threads or (1 if target.vector_width else target.threads)
        self.groups: Dim = 0
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._pointers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        # The first size is the step's number, which the program fills in.
        self._sizes: dict[Dim | None, int] = {None: 0}
        self._magnitudes: dict[Dim, None] = {}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, text: str, kind: str = "idx") -> str:
        """Declare a variable, and return its name."""
        self.line(f"{kind} {(name := self.new_name())} = {text};")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def loop(self, stop: str | int, start: str | int = 0, step: int = 1, *, unroll: bool = False) -> Iterator[str]:
        i = self.new_name()
        if unroll:
            self.line("#pragma unroll")
        with self.block(f"for (idx {i} = {start}; {i} < {stop}; {i} += {step})"):
            yield i

    def argument(self, dim: Dim) -> str:
        """A dimension that the kernel is given, as an i64."""
        return f"sizes.at[{self._sizes.setdefault(dim, len(self._sizes))}]"

    def size(self, dim: Dim) -> str:
        """A dimension for position arithmetic: baked in if it is static."""
        self.must_hold(dim)
        return f"(idx){self.argument(dim)}" if isinstance(dim, Sym) else str(dim) if dim >= 0 else f"({dim})"

    def must_hold(self, dim: Dim) -> None:
        self._magnitudes[dim] = None

    def pointer(self, buffer: Buffer, *, written: bool = False) -> str:
        if written:
            self._written.add(buffer)
        return self._pointers.setdefault(buffer, f"p{len(self._pointers)}")

    def digits(self, position: str, extents: Sequence[Dim]) -> list[str]:
        """The coordinates of a row-major position, which must lie inside `extents`."""
        found, varying = ["0"] * len(extents), [axis for axis, extent in enumerate(extents) if extent != 1]
        if position == "0" or 0 in extents:
            return found
        for axis in reversed(varying[1:]):
            size = self.size(extents[axis])
            found[axis], position = self.let(f"{position} % {size}"), self.let(f"{position} / {size}")
        if varying:
            found[varying[0]] = position
        return found

    def terms(self, strides: Strides, at: Sequence[str]) -> Iterator[tuple[str, Dim]]:
        """The digits and strides whose products add up to the position of `at`, less the offset."""
        for number, (axis, coordinate) in enumerate(zip(strides.axes, at, strict=True)):
            if strides.varies(number):
                pairs = zip(self.digits(coordinate, [f.extent for f in axis]), axis, strict=True)
                yield from ((digit, factor.stride) for digit, factor in pairs)

    def dot(self, terms: Iterable[tuple[str, Dim]], offset: Dim = 0) -> str:
        parts = [x if n == 1 else f"{x} * {self.size(n)}" for x, n in terms if x != "0" and n != 0]
        # Even a static offset is an argument: the kernels for the parts of one tensor then share their code.
        return " + ".join([*parts, f"(idx){self.argument(offset)}"] if offset != 0 else parts) or "0"

    def position(self, strides: Strides, at: Sequence[str]) -> str:
        return self.dot(self.terms(strides, at), strides.offset)

    def element(self, view: View, at: Sequence[str], *, written: bool = False, extra: str = "") -> str:
        position = self.position(view.strides, at) + (f" + (idx){extra}" if extra else "")
        return f"{self.pointer(view.buffer, written=written)}[{position}]"

    def finish(self) -> Launch:
        parameters = (
            f"GLOBAL {'' if buffer in self._written else 'const '}{c_type(buffer.dtype)}* RESTRICT {name}"
            for buffer, name in self._pointers.items()
        )
        return Launch(
            name=self.name,
            buffers=list(self._pointers),
            sizes=[0 if dim is None else dim for dim in self._sizes],
            groups=self.groups,
            threads=self.threads,
            parameters=", ".join(parameters),
            body="\n".join(self._lines),
            magnitudes=[*self._magnitudes, self.groups * self.threads],
        )


class Point:
    """Prints expressions at one set of coordinates, each once. `known` names accumulators and finished reductions."""

    def __init__(self, source: Source, at: Sequence[str], known: Mapping[Expr, str] | None = None) -> None:
        self._source, self._at, self._names = source, at, dict(known or {})

    def value(self, node: Expr) -> str:
        if node not in self._names:
            args = [self.value(arg) for arg in node.args]
            self._names[node] = self._source.let(self._text(node, args), c_type(node.dtype))
        return self._names[node]

    def store(self, stores: Sequence[Store]) -> None:
        values = [self.value(store.value) for store in stores]
        for store, value in zip(stores, values, strict=True):
            self._source.line(f"{self._source.element(store.target, self._at, written=True)} = {value};")

    def _text(self, node: Expr, args: list[str]) -> str:
        if node.op == "const":
            return _scalars.literal(node.payload, node.dtype)
        if node.op == "load":
            element = self._source.element(node.payload, self._at, extra="".join(args))
            return f"{element} != 0" if node.dtype.kind == "b" else element
        if node.op == "index":
            terms = [*self._source.terms(node.payload, self._at), ("1", node.payload.offset)]
            return " + ".join(f"(i64){digit} * {self._wide(stride)}" for digit, stride in terms)
        if node.op == "cast":
            return _scalars.cast(args[0], node.args[0].dtype, node.dtype)
        if node.op == "checked":
            return self._checked(*args, from_end=node.payload)
        return _scalars.operation(node.op, node.dtype, args)

    def _wide(self, dim: Dim) -> str:
        return self._source.argument(dim) if isinstance(dim, Sym) else _scalars.literal(dim, FAULT.dtype)

    def _checked(self, index: str, size: str, *, from_end: bool) -> str:
        s = self._source
        fault = s.pointer(FAULT, written=True)
        position = s.let(f"{index} < 0 ? {index} + {size} : {index}" if from_end else index, "i64")
        with s.block(f"if ((u64){position} >= (u64){size})"):
            s.line(f"if (!{fault}[0]) {{ {fault}[0] = sizes.at[0]; {fault}[1] = {index}; {fault}[2] = {size}; }}")
            s.line(f"{position} = 0;")
        return position


@contextlib.contextmanager
def each_point(s: Source, shape: Sequence[Dim]) -> Iterator[list[str]]:
    """Spread `shape` over the grid: a point for each thread of a GPU, a stretch of the last axis on a CPU."""
    count = dims.product(shape)
    if not s.target.vector_width:
        s.groups = dims.ceildiv(count, s.threads)
        item = s.let(f"GROUP * {s.threads} + THREAD")
        with s.block(f"if ({item} < {s.size(count)})"):
            yield s.digits(item, shape)
        return
    stretch = 256 * s.target.vector_width
    outer = (*shape[:-1], dims.ceildiv(shape[-1], stretch))
    s.groups = dims.product(outer)
    *at, part = s.digits("GROUP", outer)
    with s.loop(s.let(least(f"({part} + 1) * {stretch}", s.size(shape[-1]))), f"{part} * {stretch}") as i:
        yield [*at, i]


def least(a: str, b: str) -> str:
    return f"({a} < {b} ? {a} : {b})"
