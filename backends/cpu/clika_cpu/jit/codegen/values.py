"""Scalars, vectors and pointers in generated code. Operators emit instructions; scalars spread over vectors."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

BOOL, F16, F32, F64 = map(np.dtype, (bool, np.float16, np.float32, np.float64))
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
BF16 = np.dtype(ml_dtypes.bfloat16)

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"
_NEUTRAL = {"add": 0, "sub": 0, "shl": 0, "ashr": 0, "mul": 1, "sdiv": 1, "udiv": 1}
#: The `Function` that a value belongs to. Its module imports this one, so the type cannot be named here.
Emitter: TypeAlias = Any


@functools.cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    """Half-precision floats are carried as their bits, so that LLVM calls no helper for them."""
    name = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


def mangled(dtype: np.dtype, lanes: int) -> str:
    """The type as it appears in an intrinsic's name."""
    name = {F32: "f32", F64: "f64"}.get(dtype, type_name(dtype))
    return name if lanes == 1 else f"v{lanes}{name}"


def literal(number: Any, dtype: np.dtype, lanes: int) -> str:
    if dtype in (F32, F64):
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", dtype.type(number)).hex()
    elif dtype in (F16, BF16):
        text = str(np.array(number, dtype).view(np.int16))
    elif dtype == BOOL:
        text = "true" if number else "false"
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return text if lanes == 1 else f"splat ({type_name(dtype)} {text})"


def _binary(signed: str, unsigned: str, real: str, swapped: bool = False) -> Callable[[Value, Number], Value]:
    def emit(self: Value, other: Number) -> Value:
        is_integer = self.dtype.kind != "f"
        commutes = signed in ("add", "mul")
        if is_integer and type(other) is int and other == _NEUTRAL.get(signed) and (commutes or not swapped):
            return self
        a, b = self.f.matched(other, self) if swapped else self.f.matched(self, other)
        instruction = real if not is_integer else signed if a.dtype.kind == "i" else unsigned
        return self.f.compute(BOOL if "cmp" in instruction else a.dtype, a.lanes, f"{instruction} {a}, {b.name}")

    return emit


class Value:
    """`//` and `%` are for integers that are not negative."""

    __slots__ = ("dtype", "f", "lanes", "name")

    def __init__(self, f: Emitter, dtype: np.dtype, lanes: int, name: str) -> None:
        self.f, self.dtype, self.lanes, self.name = f, dtype, lanes, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while generating")

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    __add__, __radd__ = _binary("add", "add", "fadd"), _binary("add", "add", "fadd", True)
    __sub__, __rsub__ = _binary("sub", "sub", "fsub"), _binary("sub", "sub", "fsub", True)
    __mul__, __rmul__ = _binary("mul", "mul", "fmul"), _binary("mul", "mul", "fmul", True)
    __truediv__, __rtruediv__ = _binary("sdiv", "udiv", "fdiv"), _binary("sdiv", "udiv", "fdiv", True)
    __floordiv__, __rfloordiv__ = _binary("udiv", "udiv", ""), _binary("udiv", "udiv", "", True)
    __mod__, __rmod__ = _binary("urem", "urem", ""), _binary("urem", "urem", "", True)
    __and__, __or__, __xor__ = _binary("and", "and", ""), _binary("or", "or", ""), _binary("xor", "xor", "")
    __rand__, __ror__ = __and__, __or__
    __lshift__, __rshift__ = _binary("shl", "shl", ""), _binary("ashr", "lshr", "")
    __lt__, __le__ = _binary("icmp slt", "icmp ult", "fcmp olt"), _binary("icmp sle", "icmp ule", "fcmp ole")
    __gt__, __ge__ = _binary("icmp sgt", "icmp ugt", "fcmp ogt"), _binary("icmp sge", "icmp uge", "fcmp oge")
    equals, differs = _binary("icmp eq", "icmp eq", "fcmp oeq"), _binary("icmp ne", "icmp ne", "fcmp une")

    def __neg__(self) -> Value:
        return self.f.compute(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        vector = type_name(self.dtype, lanes)
        return self.f.compute(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0").pick([0] * lanes)

    def pick(self, positions: Sequence[int], second: Value | None = None) -> Value:
        """The lanes at `positions`, counted through this vector and on through `second`."""
        if len(positions) == 1:
            return self.f.compute(self.dtype, 1, f"extractelement {self}, i32 {positions[0]}")
        mask = f"<{len(positions)} x i32> <{', '.join(f'i32 {position}' for position in positions)}>"
        other = f"{self.type} poison" if second is None else second
        return self.f.compute(self.dtype, len(positions), f"shufflevector {self}, {other}, {mask}")

    def bits_as(self, dtype: np.dtype) -> Value:
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Value(self.f, dtype, lanes, self.name)
        return self.f.compute(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def cast(self, dtype: np.dtype) -> Value:
        """As numpy converts, with floats going through a wide integer so that narrow ones wrap."""
        source = self.dtype
        if dtype == source:
            return self
        if source in (F16, BF16):
            return self._widened().cast(dtype)
        if dtype in (F16, BF16):
            return self.cast(F32)._narrowed(dtype)
        if dtype == BOOL:
            return self.differs(0)
        if source.kind == "f" and dtype.kind == "f":
            return self._convert("fpext" if dtype == F64 else "fptrunc", dtype)
        if source.kind == "f":
            whole = self._convert("fptoui" if dtype == np.uint64 else "fptosi", I32 if dtype == I32 else I64)
            return self.f.compute(whole.dtype, self.lanes, f"freeze {whole}").cast(dtype)
        if dtype.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", dtype)
        if source != BOOL and dtype.itemsize <= source.itemsize:
            return self.bits_as(dtype) if dtype.itemsize == source.itemsize else self._convert("trunc", dtype)
        return self._convert("sext" if source.kind == "i" else "zext", dtype)

    def _convert(self, instruction: str, dtype: np.dtype) -> Value:
        return self.f.compute(dtype, self.lanes, f"{instruction} {self} to {type_name(dtype, self.lanes)}")

    def _widened(self) -> Value:
        if self.dtype == BF16:
            return (self.bits_as(U16).cast(U32) << 16).bits_as(F32)
        half = self.type.replace("i16", "half")
        bits = self.f.compute(F16, self.lanes, f"bitcast {self} to {half}")
        return self.f.compute(F32, self.lanes, f"fpext {half} {bits.name} to {type_name(F32, self.lanes)}")

    def _narrowed(self, dtype: np.dtype) -> Value:
        if dtype == BF16 == self.f.target.product_type and self.lanes == 16:
            # The instruction takes subnormal numbers for zero, as the products in bfloat16 do anyway.
            rounded = self.f.compute(BF16, self.lanes, f"fptrunc {self} to <16 x bfloat>")
            return self.f.compute(BF16, self.lanes, f"bitcast <16 x bfloat> {rounded.name} to <16 x i16>")
        if dtype == BF16:
            bits = self.bits_as(U32)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return self.f.select(self.equals(self), nearest_even, 0x7FC0).cast(U16).bits_as(BF16)
        words = type_name(F16, self.lanes)
        half = words.replace("i16", "half")
        rounded = self.f.compute(F16, self.lanes, f"fptrunc {self} to {half}")
        return self.f.compute(F16, self.lanes, f"bitcast {half} {rounded.name} to {words}")


class Pointer:
    """Adding counts elements; adding a vector gives one address for each lane."""

    __slots__ = ("dtype", "f", "lanes", "name")

    def __init__(self, f: Emitter, dtype: np.dtype, name: str, lanes: int = 1) -> None:
        self.f, self.dtype, self.name, self.lanes = f, dtype, name, lanes

    def __str__(self) -> str:
        return f"ptr {self.name}" if self.lanes == 1 else f"<{self.lanes} x ptr> {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        steps = self.f.value(offset)
        element = type_name(U8 if self.dtype == BOOL else self.dtype)
        moved = self.f.compute(I64, 1, f"getelementptr {element}, {self}, {steps}")
        return Pointer(self.f, self.dtype, moved.name, max(self.lanes, steps.lanes))

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Number) -> None:
        (self + offset).store(self.f.value(value, self.dtype))

    def to(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.f, dtype, self.name, self.lanes)

    @property
    def address(self) -> Value:
        return self.f.compute(I64, 1, f"ptrtoint {self} to i64")

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes that `mask` leaves out touch no memory, and read as zero."""
        if self.dtype == BOOL:
            return self.to(U8).load(lanes, mask).cast(BOOL)
        lanes = max(lanes, self.lanes)
        vector = type_name(self.dtype, lanes)
        if lanes == 1 or (mask is None and self.lanes == 1):
            return self.f.emit(self.dtype, lanes, f"load {vector}, {self}, align 1")
        zero = self.f.constant(0, self.dtype, lanes)
        return self.f.call(self._masked("load", "gather", lanes), zero, self._unaligned, self._mask(mask, lanes), zero)

    def load_every(self, stride: int, lanes: int) -> Value:
        """Elements that lie `stride` apart, from whole vectors. Nothing outside the first and the last is touched."""
        wanted = [lane * stride for lane in range(lanes)]
        low, high = min(wanted), max(wanted) + 1
        result = None
        for start in (min(at, high - lanes) for at in range(low, high, lanes)):
            picks = [at - start if 0 <= at - start < lanes else lanes + lane for lane, at in enumerate(wanted)]
            result = (self + start).load(lanes).pick(picks, result)
        assert result is not None
        return result

    def store(self, value: Value, mask: Value | None = None) -> None:
        if self.dtype == BOOL:
            self.to(U8).store(value.cast(U8), mask)
        elif value.lanes == 1 or (mask is None and self.lanes == 1):
            self.f.line(f"store {value}, {self}, align 1")
        elif self.lanes == 1 and mask is not None and mask.name.startswith("<"):
            # A known mask becomes plain stores. LLVM would turn one with a single lane into a scalar store itself, but
            # of the wide type if the value was just narrowed.
            start, count = 0, mask.name.count("true")
            while start < count:
                piece = 1 << (count - start).bit_length() - 1
                (self + start).store(value.pick(range(start, start + piece)))
                start += piece
        else:
            name = self._masked("store", "scatter", value.lanes)
            self.f.call(name, None, value, self._unaligned, self._mask(mask, value.lanes))

    def prefetch(self, level: int = 2) -> None:
        """Into that level of the cache. Any address is safe."""
        self.f.call("llvm.prefetch.p0", None, self, "i32 0", f"i32 {4 - level}", "i32 1")

    def atomic_load(self) -> Value:
        return self.f.emit(I64, 1, f"load atomic i64, {self} acquire, align 8")

    def atomic_store(self, value: Index) -> None:
        self.f.line(f"store atomic {self.f.value(value)}, {self} release, align 8")

    def atomic_add(self, amount: Index) -> None:
        self.f.emit(I64, 1, f"atomicrmw add {self}, {self.f.value(amount)} acq_rel")

    def compare_exchange(self, expected: Index, new: Index) -> Value:
        """Whether it happened."""
        pair = self.f.emit(I64, 1, f"cmpxchg {self}, {self.f.value(expected)}, {self.f.value(new)} acq_rel acquire")
        return self.f.emit(BOOL, 1, f"extractvalue {{i64, i1}} {pair.name}, 1")

    @property
    def _unaligned(self) -> str:
        return f"{str(self).removesuffix(self.name)}align 1 {self.name}"

    def _masked(self, contiguous: str, scattered: str, lanes: int) -> str:
        kind, pointer = (contiguous, "p0") if self.lanes == 1 else (scattered, f"v{lanes}p0")
        return f"llvm.masked.{kind}.{mangled(self.dtype, lanes)}.{pointer}"

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return self.f.constant(True, BOOL, lanes) if mask is None else mask
