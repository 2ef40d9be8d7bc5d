"""A sequence of records that is compressed in memory."""

import array
import copy
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import msgspec

_DICTIONARY_RECORD_COUNT = 256
_DICTIONARY_BYTES = 2**15  # zlib's window size


class CompressedSequence[T](Sequence[T]):
    """Records of one `record_type`, each stored as compressed msgpack and decoded on every access.

    A record is too short to compress well alone, so the first records are a shared zlib dictionary.
    """

    def __init__(self, records: Iterable[T], record_type: type[T]) -> None:
        encoded = map(msgspec.msgpack.Encoder().encode, records)
        first_records = list(itertools.islice(encoded, _DICTIONARY_RECORD_COUNT))
        self._dictionary = b"".join(first_records)[-_DICTIONARY_BYTES:]
        self._decoder = msgspec.msgpack.Decoder(record_type)
        self._bytes, self._offsets = bytearray(), array.array("q", [0])
        template_compressor = zlib.compressobj(3, wbits=-zlib.MAX_WBITS, memLevel=6, zdict=self._dictionary)
        for record in itertools.chain(first_records, encoded):
            compressor = template_compressor.copy()
            self._bytes += compressor.compress(record) + compressor.flush()
            self._offsets.append(len(self._bytes))
        self._indices = range(len(self._offsets) - 1)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[T]:
        return map(self._decode_record, self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "CompressedSequence[T]": ...
    def __getitem__(self, index: int | slice) -> "T | CompressedSequence[T]":
        if not isinstance(index, slice):
            return self._decode_record(self._indices[index])
        view = copy.copy(self)
        view._indices = self._indices[index]
        return view

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def _decode_record(self, index: int) -> T:
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS, self._dictionary)
        return self._decoder.decode(
            decompressor.decompress(self._bytes[self._offsets[index] : self._offsets[index + 1]])
        )
