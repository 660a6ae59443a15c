"""Writes one function as LLVM IR, with structured control flow, so that no generator handles blocks or phi nodes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clika_cpu.jit.codegen.values import BOOL, I32, I64, Index, Number, Pointer, Value, literal, mangled, type_name
from clika_cpu.jit.target import Target
from clika_cpu.loader.layout import WINDOWS_PREFIX


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, f: Function, initial: Value) -> None:
        self._f, self._like = f, initial
        self._slot = f.allocate(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._f.emit(self._like.dtype, self._like.lanes, f"load {self._like.type}, ptr {self._slot}")

    def set(self, value: Number) -> None:
        self._f.line(f"store {self._f.matched(self._like, value)[1]}, ptr {self._slot}")


class Function:
    """Takes int64 parameters, and returns an int64.

    On every system, generated functions call each other as on Linux. Only an `entry`, which the system or Python calls,
    follows the system's own convention.
    """

    def __init__(self, name: str, parameters: int, target: Target, *, entry: bool = False) -> None:
        self.name, self.target, self._is_entry = name, target, entry
        self.parameters = [Value(self, I64, 1, f"%p{i}") for i in range(parameters)]
        self.declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._lines: list[str] = []
        # The pure instructions that dominate the current point, for reuse.
        self._scopes: list[dict[str, Value]] = [{}]

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, dtype: np.dtype, lanes: int, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, dtype, lanes, name)

    def compute(self, dtype: np.dtype, lanes: int, instruction: str) -> Value:
        """An instruction that depends on nothing but its operands."""
        for scope in self._scopes:
            if (known := scope.get(instruction)) is not None:
                return Value(self, dtype, lanes, known.name)
        self._scopes[-1][instruction] = value = self.emit(dtype, lanes, instruction)
        return value

    def call(self, name: str, like: Value | None, *args: object, pure: bool = False) -> Any:
        """Call an intrinsic or a generated function, whose result has the type of `like`."""
        result, texts = "void" if like is None else like.type, [str(arg) for arg in args]
        result = f"win64cc {result}" if name.startswith(WINDOWS_PREFIX) else result
        types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts)
        if name not in self.declarations:
            self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        instruction = f"call {result} @{name}({', '.join(texts)})"
        if like is None:
            return self.line(instruction)
        return (self.compute if pure else self.emit)(like.dtype, like.lanes, instruction)

    def call_c(self, name: str, like: Value, *args: object) -> Any:
        """Call a function of the system's C library."""
        return self.call(WINDOWS_PREFIX * self.target.is_windows + name, like, *args)

    def call_address(self, address: Value, *args: Index) -> Value:
        return self.emit(
            I64, 1, f"call i64 {self.pointer(address).name}({', '.join(str(self.value(a)) for a in args)})"
        )

    def intrinsic(self, name: str, *operands: Number) -> Value:
        """One whose operands and result all have one type."""
        values = self.matched(*operands)
        return self.call(f"llvm.{name}.{mangled(values[0].dtype, values[0].lanes)}", values[0], *values, pure=True)

    def pinned(self, x: Value) -> Value:
        """The same vector, computed by this point. LLVM would regroup sums of integers, and run out of registers."""
        register = "v" if self.target.is_x86 else "w"
        return self.emit(x.dtype, x.lanes, f'call {x.type} asm sideeffect "", "={register},0"({x})')

    def constant(self, number: Any, dtype: np.dtype, lanes: int = 1) -> Value:
        return Value(self, dtype, lanes, literal(number, dtype, lanes))

    def vector(self, numbers: Sequence[Any], dtype: np.dtype) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        return Value(self, dtype, len(numbers), f"<{', '.join(str(self.constant(n, dtype)) for n in numbers)}>")

    def value(self, number: Number, dtype: np.dtype = I64) -> Value:
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def matched(self, *operands: Number) -> list[Value]:
        """The operands with one number of lanes; plain numbers take the type of the first value."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = (values[0].dtype, max(x.lanes for x in values)) if values else (I64, 1)
        return [x.spread(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in operands]

    def select(self, condition: Value | bool, a: Number, b: Number) -> Value:
        first, second = self.matched(a, b)
        if not isinstance(condition, Value):
            return first if condition else second
        lanes = max(condition.lanes, first.lanes)
        return self.compute(first.dtype, lanes, f"select {condition}, {first.spread(lanes)}, {second.spread(lanes)}")

    def min(self, a: Any, b: Any) -> Any:
        """Of numbers, a number. A NaN in `a` is kept, and one in `b` is not."""
        return self.select(b < a, b, a) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)

    def max(self, a: Any, b: Any) -> Any:
        return self.select(b > a, b, a) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)

    def fma(self, a: Number, b: Number, c: Number) -> Value:
        return self.intrinsic("fma", a, b, c)

    def first_lanes(self, count: Index, lanes: int) -> Value | None:
        """The mask of the lanes below `count`; None if that is all of them."""
        if isinstance(count, int):
            return None if count >= lanes else self.vector([lane < count for lane in range(lanes)], BOOL)
        return self.vector(range(lanes), I32) < self.min(count, lanes).cast(I32)

    def pointer(self, address: Value, dtype: np.dtype = I64) -> Pointer:
        return Pointer(self, dtype, self.compute(I64, 1, f"inttoptr {address} to ptr").name)

    def allocate(self, type_text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._allocations.append(f"{name} = alloca {type_text}, align 64")
        return name

    def local(self, dtype: np.dtype, count: int) -> Pointer:
        """An array on the stack."""
        return Pointer(
            self, dtype, self.allocate(f"[{count} x {type_name(np.dtype('u1') if dtype == BOOL else dtype)}]")
        )

    def variable(self, initial: Number) -> Variable:
        return Variable(self, self.value(initial))

    @contextlib.contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.line(f"br {self.value(condition, BOOL)}, label %{body}, label %{after}\n{body}:")
        with self._scope():
            yield
        self.line(f"br label %{after}\n{after}:")

    def cases(self, condition: Value | bool) -> Iterator[bool]:
        """`for holds in f.cases(c):` emits its body for each outcome that can happen."""
        if not isinstance(condition, Value):
            yield condition
            return
        labels, after = (self._label(), self._label()), self._label()
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, holds in zip(labels, (True, False), strict=True):
            self.line(f"{label}:")
            with self._scope():
                yield holds
            self.line(f"br label %{after}")
        self.line(f"{after}:")

    def loop(self, start: Index, stop: Index, step: Index = 1, *, unroll: int = 1) -> Iterator[Index]:
        """`for i in f.loop(0, n):` emits a loop. One of at most `unroll` known iterations is written out."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= unroll * step:
            yield from range(start, stop, step)
            return
        counter, body, after = self.variable(start), self._label(), self._label()
        self.line(f"br {self.value(start < stop, BOOL)}, label %{body}, label %{after}\n{body}:")
        with self._scope():
            yield (i := counter.get())
            counter.set(following := self.compute(I64, 1, f"add nsw {i}, {self.value(step).name}"))
            self.line(f"br {following < stop}, label %{body}, label %{after}\n{after}:")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Any]:
        """An endless loop. It gives the function that leaves it if a condition holds."""
        body, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            rest = self._label()
            self.line(f"br {condition}, label %{after}, label %{rest}\n{rest}:")

        self.line(f"br label %{body}\n{body}:")
        with self._scope():
            yield leave_if
        self.line(f"br label %{body}\n{after}:")

    def give(self, result: Index) -> None:
        self.line(f"ret {self.value(result)}\n{self._label()}:")

    def text(self) -> str:
        convention = "win64cc " * (self._is_entry and self.target.is_windows)
        header = f"define {convention}i64 @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, *self._allocations, *self._lines, "ret i64 0\n}"])

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self._scopes.append({})
        yield
        self._scopes.pop()


def module_text(*functions: Function) -> str:
    declarations = {name: text for f in functions for name, text in f.declarations.items()}
    outside = (text for name, text in declarations.items() if all(f.name != name for f in functions))
    rules = " ".join(
        ['nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"', *functions[0].target.stack_rules]
    )
    attributes = f"attributes #0 = {{ {rules} }}"
    return "\n".join([*outside, *(f.text() for f in functions), attributes])
