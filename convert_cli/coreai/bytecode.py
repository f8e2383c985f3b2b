"""Finds and replaces the blobs of an MLIR bytecode file, so that weights never pass through Apple's converter.

The converter would hold them all in memory, twice. So it saves and loads a program whose blobs are a few bytes each,
and the weights are streamed in or left out here. https://mlir.llvm.org/docs/BytecodeFormat/ describes the format.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

_MAGIC = b"ML\xefR"
_STRINGS, _RESOURCES, _RESOURCE_SIZES = 0, 5, 6
_IS_ALIGNED, _PADDING, _BLOB = 0x80, b"\xcb", b"\x00"
_PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class ResourceBlob:
    alignment: int
    offset: int
    size: int


@dataclass(frozen=True)
class Content:
    size: int
    # Buffers that come to `size` bytes.
    pieces: Iterable[Any]


@dataclass(frozen=True)
class _Section:
    kind: int
    offset: int
    size: int


class Bytecode:
    """Raises ValueError for a file that is not whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ValueError("it is not MLIR bytecode")
            # The version and the producer's name follow.
            _number(file)
            while file.read(1).strip(b"\0"):
                pass
            self._header_size, self._sections = file.tell(), {one.kind: one for one in _sections(file)}
            if _STRINGS not in self._sections:
                raise ValueError("it ends early")
            # The numbers that open the list of blobs, and the number of each blob's name among the strings.
            self._preamble: list[int] = []
            self._keys: list[int] = []
            self.blobs = self._find_blobs(file) if _RESOURCES in self._sections else {}

    def pieces(self, offset: int, size: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(offset)
            for start in range(0, size, _PIECE_BYTES):
                yield file.read(min(_PIECE_BYTES, size - start))

    def rewritten(self, contents: Mapping[str, Content]) -> Iterator[Any]:
        """The pieces of a file in which the blobs of these names have other contents."""
        entries, sizes, end = [], b"".join(map(_encoded, self._preamble)), 0
        for key, (name, blob) in zip(self._keys, self.blobs.items(), strict=True):
            content = contents.get(name) or Content(blob.size, self.pieces(blob.offset, blob.size))
            head = _aligned(_encoded(blob.alignment) + _encoded(content.size), end, blob.alignment)
            entries.append((head, content))
            sizes += _encoded(key) + _encoded(len(head) + content.size) + _BLOB
            end += len(head) + content.size
        changed = {
            _RESOURCE_SIZES: Content(len(sizes), [sizes]),
            _RESOURCES: Content(
                end, (piece for head, own in entries for part in ([head], own.pieces) for piece in part)
            ),
        }
        yield from self.pieces(0, position := self._header_size)
        for section in self._sections.values():
            content = changed.get(section.kind) or Content(section.size, self.pieces(section.offset, section.size))
            head = bytes([section.kind]) + _encoded(content.size)
            # MLIR's writer states an alignment only where the data would otherwise lack it.
            alignment = max((blob.alignment for blob in self.blobs.values() if section.kind == _RESOURCES), default=1)
            if (position + len(head)) % alignment:
                head = bytes([section.kind | _IS_ALIGNED]) + head[1:] + _encoded(alignment)
                head = _aligned(head, position, alignment)
            yield head
            yield from content.pieces
            position += len(head) + content.size

    def _find_blobs(self, file: BinaryIO) -> dict[str, ResourceBlob]:
        file.seek(self._sections[_STRINGS].offset)
        lengths = [_number(file) for _ in range(_number(file))]
        strings = [file.read(length)[:-1] for length in reversed(lengths)]
        listing = self._sections[_RESOURCE_SIZES]
        file.seek(listing.offset)
        # Apple's programs have no external resources, and one group of them: that of the builtin dialect.
        self._preamble = externals, _, count = [_number(file) for _ in range(3)]
        listed = [(_number(file), _number(file), file.read(1)) for _ in range(count)]
        if externals or file.tell() != listing.offset + listing.size or any(kind != _BLOB for *_, kind in listed):
            raise ValueError("its resources are of an unknown kind")
        blobs, start = {}, self._sections[_RESOURCES].offset
        for key, size, _ in listed:
            file.seek(start)
            alignment, own_size = _number(file), _number(file)
            self._keys.append(key)
            blobs[strings[key].decode()] = ResourceBlob(alignment, start + size - own_size, own_size)
            start += size
        return blobs


def _sections(file: BinaryIO) -> Iterator[_Section]:
    end = os.fstat(file.fileno()).st_size
    while kind := file.read(1):
        size, alignment = _number(file), _number(file) if kind[0] & _IS_ALIGNED else 1
        offset = file.tell() + -file.tell() % (alignment or 1)
        if offset + size > end:
            raise ValueError("it ends early")
        yield _Section(kind[0] & ~_IS_ALIGNED, offset, size)
        file.seek(offset + size)


def _aligned(head: bytes, position: int, alignment: int) -> bytes:
    return head + _PADDING * (-(position + len(head)) % alignment)


def _number(file: BinaryIO) -> int:
    """The trailing zeros of the first byte count the bytes that follow it."""
    if not (first := file.read(1)):
        raise ValueError("it ends early")
    if not first[0]:
        return int.from_bytes(file.read(8), "little")
    length = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + file.read(length - 1), "little") >> length


def _encoded(number: int) -> bytes:
    length = max(1, -(-number.bit_length() // 7))
    return ((2 * number + 1) << (length - 1)).to_bytes(length, "little")
