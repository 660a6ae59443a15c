"""Links LLVM's ELF objects into flat code that runs wherever it is mapped, from the start of a page.

A call to the C library goes through a stub that jumps by a pointer, which is all that the loader has to fill in.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _CONTENTS = 2, 4, 1
_WRITABLE, _ALLOCATED = 1, 2
_UNDEFINED, _GLOBAL_FUNCTION = 0, 0x12
_CACHE_LINE = 64
#: Eight bytes that jump by the pointer after them.
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp [rip + 2]
    _AARCH64: struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, [pc + 8]; br x16
}


class LinkError(Exception):
    """An object has something that a flat image cannot express."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: int
    info: int
    visibility: int
    section: int
    value: int
    size: int


class Linker:
    def __init__(self) -> None:
        self._code = bytearray()
        self._stubs: dict[str, int] = {}

    def add(self, elf: bytes) -> dict[str, int]:
        """Append an object, and give the offsets of its functions. Objects do not refer to each other."""
        (machine,) = struct.unpack_from("<H", elf, 18)
        if elf[:6] != b"\x7fELF\x02\x01" or machine not in _STUBS:
            raise LinkError("not an ELF object for x86-64 or AArch64")
        (first,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
        sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[first : first + 64 * count])]
        starts = {i: self._place(elf, section) for i, section in enumerate(sections) if section.flags & _ALLOCATED}
        (table,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
        symbols = [_Symbol(*fields) for fields in _records(elf, table, "<IBBHQQ")]

        def name_of(symbol: _Symbol) -> str:
            start = sections[table.link].offset + symbol.name
            return elf[start : elf.index(0, start)].decode()

        def offset_of(symbol: _Symbol) -> int:
            if symbol.section not in starts:
                raise LinkError(f"the symbol {name_of(symbol)!r} is neither defined nor a function that is called")
            return starts[symbol.section] + symbol.value

        for section in sections:
            if section.kind == _RELOCATIONS and section.info in starts:
                for offset, kind, number, addend in _records(elf, section, "<QIIq"):
                    symbol = symbols[number]
                    is_import = symbol.section == _UNDEFINED and (machine, kind) in _CALLS
                    target = self._stub(name_of(symbol), machine) if is_import else offset_of(symbol)
                    self._relocate(machine, kind, starts[section.info] + offset, target + addend)
        return {name_of(symbol): offset_of(symbol) for symbol in symbols if symbol.info == _GLOBAL_FUNCTION}

    def contents(self, exports: dict[str, int]) -> dict[str, Any]:
        """What `loader.code.MappedCode` takes."""
        imports = {name: stub + 8 for name, stub in self._stubs.items()}
        return {"bytes": bytes(self._code), "imports": imports, "exports": exports}

    def _place(self, elf: bytes, section: _Section) -> int:
        if section.flags & _WRITABLE or section.kind != _CONTENTS:
            raise LinkError(
                f"a section of kind {section.kind} with flags {section.flags} is neither code nor constants"
            )
        return self._append(elf[section.offset : section.offset + section.size], max(section.alignment, _CACHE_LINE))

    def _append(self, data: bytes, alignment: int) -> int:
        self._code += bytes(-len(self._code) % alignment) + data
        return len(self._code) - len(data)

    def _stub(self, name: str, machine: int) -> int:
        if name not in self._stubs:
            self._stubs[name] = self._append(_STUBS[machine] + bytes(8), 16)
        return self._stubs[name]

    def _relocate(self, machine: int, kind: int, place: int, target: int) -> None:
        if (machine, kind) not in _FIELDS:
            raise LinkError(f"unknown relocation {kind} for machine {machine}")
        (word,) = struct.unpack_from("<I", self._code, place)
        struct.pack_into("<I", self._code, place, word | _FIELDS[machine, kind](place, target))


def _records(elf: bytes, section: _Section, layout: str) -> Iterator[Sequence[int]]:
    return struct.iter_unpack(layout, elf[section.offset : section.offset + section.size])


def _signed(number: int, bits: int) -> int:
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise LinkError(f"a distance of {number} does not fit in {bits} bits")
    return number & (1 << bits) - 1


def _distance(place: int, target: int) -> int:
    return _signed(target - place, 32)


def _branch(place: int, target: int) -> int:
    return _signed((target - place) >> 2, 26)


def _pages(place: int, target: int) -> int:
    pages = _signed((target >> 12) - (place >> 12), 21)
    return (pages & 3) << 29 | (pages >> 2) << 5


def _within_page(unit: int) -> Callable[[int, int], int]:
    def field(place: int, target: int) -> int:
        if target % unit:
            raise LinkError(f"a constant of {unit} bytes is not aligned")
        return (target & 0xFFF) // unit << 10

    return field


#: For each relocation, the bits to set in the 32-bit word at `place`.
_FIELDS: dict[tuple[int, int], Callable[[int, int], int]] = {
    (_X86_64, 2): _distance,  # PC32
    (_X86_64, 4): _distance,  # PLT32
    (_AARCH64, 261): _distance,  # PREL32
    (_AARCH64, 275): _pages,  # ADR_PREL_PG_HI21
    (_AARCH64, 277): _within_page(1),  # ADD_ABS_LO12_NC
    (_AARCH64, 278): _within_page(1),  # LDST8_ABS_LO12_NC
    (_AARCH64, 282): _branch,  # JUMP26
    (_AARCH64, 283): _branch,  # CALL26
    (_AARCH64, 284): _within_page(2),  # LDST16_ABS_LO12_NC
    (_AARCH64, 285): _within_page(4),  # LDST32_ABS_LO12_NC
    (_AARCH64, 286): _within_page(8),  # LDST64_ABS_LO12_NC
    (_AARCH64, 299): _within_page(16),  # LDST128_ABS_LO12_NC
}
_CALLS = {(_X86_64, 4), (_AARCH64, 282), (_AARCH64, 283)}
