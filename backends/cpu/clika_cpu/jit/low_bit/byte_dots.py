"""Sums of products of codes and int8 activations, four to a lane, for each family of instructions.

Every form is exact, so all processors get the same integers.
"""

from __future__ import annotations

import abc

import attrs

from clika_cpu.jit.arithmetic.integers import pair_products, pair_sums, widened_pairs
from clika_cpu.jit.codegen.values import I8, I16, U8, U32, Pointer, Value, mangled
from clika_cpu.jit.target import Target


@attrs.frozen
class ByteDot(abc.ABC):
    """A sum is begun, gets at most eight steps, and is ended. Operands are vectors of 32-bit words."""

    #: What is taken from each code to make it a signed byte, or 0.
    shift: int = 0

    def codes(self, word: Value, field: int, bits: int) -> Value:
        """One field of each byte, as `add` takes it."""
        if bits == 8:
            return word ^ 0x80808080 if self.shift else word
        return (word >> field * bits) & 0x01010101 * (2**bits - 1)

    def activations(self, place: Pointer, step: int, lanes: int) -> Value:
        return place.to(U32)[step].spread(lanes)

    def begin(self, offset: Value) -> Value | None:
        """`offset` is added to the sum, either here or by `end`."""
        return offset

    @abc.abstractmethod
    def add(self, total: Value | None, codes: Value, activations: Value) -> Value: ...

    def end(self, total: Value, offset: Value) -> Value:
        return total


class Vnni(ByteDot):
    def add(self, total: Value | None, codes: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * codes.lanes}"
        return codes.f.pinned(codes.f.call(name, total, total, codes.bits_as(U8), activations.bits_as(I8)))


class ShortSums(ByteDot):
    """For codes of up to 4 bits: 16 products of at most 15 * 127 fit 16 bits, so the sum is widened only once."""

    def begin(self, offset: Value) -> None:
        return None

    def add(self, total: Value | None, codes: Value, activations: Value) -> Value:
        pairs = pair_products(codes, activations)
        return pairs.f.pinned(pairs if total is None else total + pairs)

    def end(self, total: Value, offset: Value) -> Value:
        return widened_pairs(total) + offset


class MovedSigns(ByteDot):
    """For 8-bit codes: each gives its sign to the activation, so that a pair of products cannot saturate."""

    def add(self, total: Value | None, codes: Value, activations: Value) -> Value:
        f, weights, values = codes.f, codes.bits_as(I8), activations.bits_as(I8)
        if f.target.is_avx512:
            signed = f.select(weights < 0, -values, values)
        else:
            signed = f.call("llvm.x86.avx2.psign.b", values, values, weights, pure=True)
        sizes = f.call(f"llvm.abs.{mangled(I8, weights.lanes)}", weights, weights, "i1 false", pure=True)
        assert total is not None
        return f.pinned(total + widened_pairs(pair_products(sizes, signed)))


class NeonDot(ByteDot):
    def activations(self, place: Pointer, step: int, lanes: int) -> Value:
        """The instruction picks a lane itself, so one load serves four steps."""
        words = (place.to(U32) + step // lanes * lanes).load(lanes)
        return words.pick([step % lanes] * lanes)

    def add(self, total: Value | None, codes: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return codes.f.call(name, total, total, codes.bits_as(I8), activations.bits_as(I8))


class Widening(ByteDot):
    """For NEON without dot products."""

    def add(self, total: Value | None, codes: Value, activations: Value) -> Value:
        products = codes.bits_as(I8).cast(I16) * activations.bits_as(I8).cast(I16)
        assert total is not None
        return total + pair_sums(pair_sums(products))


def choose_dot(target: Target, bits: int) -> ByteDot:
    shift = 128 if bits == 8 else 0
    if not target.is_x86:
        return NeonDot(shift) if target.has("dotprod") else Widening(shift)
    if target.has_byte_dot:
        return Vnni()
    return MovedSigns(shift) if bits == 8 else ShortSums()
