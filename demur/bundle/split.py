"""A fused graph as two, the backbone and the head, so that bundles can share a backbone.

Serving does without the `onnx` package. This needs only to sort the records of the file, and reads
them in protobuf's wire format.
"""

import hashlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

HEAD_PREFIX = "head/"  # Of the names of the head's tensors.
LINK_PREFIX = "link/"  # Of the names of the nodes that feed the head, and give out its results.

LEAST_SHARED = 8 * 2**20  # Bytes. A smaller backbone would feel the cost of a second session.

# The numbers of fields in onnx.proto.
_GRAPH = 7
_NODE, _INITIALIZER, _INPUT, _OUTPUT, _VALUE_INFO = 1, 5, 11, 12, 13
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME = 1, 2, 3
_NAME = {_NODE: _NODE_OUTPUT, _INITIALIZER: 8, _VALUE_INFO: 1}
_FLOAT_TENSOR = b"\x12\x04\x0a\x02\x08\x01"  # The type of a value, with no shape.


@dataclass(frozen=True)
class SplitGraph:
    backbone: bytes
    backbone_id: str  # Equal for equal backbones.
    head: bytes  # Its inputs are the backbone's outputs.
    layout: list[
        bytes | tuple[bool, int, int]
    ]  # The fused file: bytes, or spans of one of the two.
    head_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def pieces(self) -> Iterator[bytes | memoryview]:
        """Joined, they are the fused graph, byte for byte."""
        for piece in self.layout:
            if isinstance(piece, bytes):
                yield piece
            else:
                in_head, start, end = piece
                yield memoryview(self.head if in_head else self.backbone)[start:end]


class _Record(NamedTuple):
    number: int
    whole: memoryview
    value: memoryview


def split_graph(fused: bytes) -> SplitGraph | None:
    """None if the backbone is small, or if the file is no graph that a fit wrote."""
    try:
        return _split(fused) if len(fused) >= LEAST_SHARED else None
    except (IndexError, ValueError):  # onnxruntime will say what is wrong with it.
        return None


def _split(fused: bytes) -> SplitGraph | None:
    model = list(_records(memoryview(fused)))
    at = [each.number for each in model].index(_GRAPH)
    before, after = (b"".join(r.whole for r in part) for part in (model[:at], model[at + 1 :]))
    records = list(_records(model[at].value))
    runs = [(side, [r.whole for r in run]) for side, run in groupby(records, _is_in_head)]
    sizes = [sum(len(r) for side, run in runs if side == wanted for r in run) for wanted in (0, 1)]
    taps = [
        _name(each, _NODE_INPUT)
        for each in records
        if each.number == _NODE
        and _name(each, _NODE_NAME).startswith(f"{LINK_PREFIX}{HEAD_PREFIX}")
    ]
    if sizes[0] < LEAST_SHARED or not taps:
        return None
    values = [_field(1, tap.encode()) + _FLOAT_TENSOR for tap in taps]
    graphs, offsets = [], []
    for in_head, number in enumerate((_OUTPUT, _INPUT)):
        declared = b"".join(_field(number, value) for value in values)
        opening = before + _opening(_GRAPH, len(declared) + sizes[in_head]) + declared
        own = (record for side, run in runs if side == in_head for record in run)
        graphs.append(b"".join([opening, *own, after]))
        offsets.append(len(opening))
    layout: list[bytes | tuple[bool, int, int]] = [before + _opening(_GRAPH, len(model[at].value))]
    for side, run in runs:
        start, offsets[side] = offsets[side], offsets[side] + sum(map(len, run))
        layout.append((side, start, offsets[side]))
    return SplitGraph(graphs[0], hashlib.sha256(graphs[0]).hexdigest(), graphs[1], [*layout, after])


def _is_in_head(record: _Record) -> bool:
    if record.number == _NODE and _name(record, _NODE_NAME).startswith(LINK_PREFIX):
        return True
    if record.number in _NAME:
        return _name(record, _NAME[record.number]).startswith(HEAD_PREFIX)
    return record.number == _OUTPUT


def _name(record: _Record, number: int) -> str:
    return next((str(r.value, "utf-8") for r in _records(record.value) if r.number == number), "")


def _records(message: memoryview) -> Iterator[_Record]:
    at = 0
    while (start := at) < len(message):
        key, at = _read_varint(message, at)
        if key & 7 == 2:
            size, at = _read_varint(message, at)
        else:  # A number of four or eight bytes, or a varint.
            size = {5: 4, 1: 8}.get(key & 7) or _read_varint(message, at)[1] - at
        at += size
        yield _Record(key >> 3, message[start:at], message[at - size : at])


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Its value, and the place after it."""
    end = at
    while message[end] & 0x80:
        end += 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[at : end + 1])), end + 1


def _field(number: int, value: bytes) -> bytes:
    return _opening(number, len(value)) + value


def _opening(number: int, size: int) -> bytes:
    opening = [number << 3 | 2]
    while size > 0x7F:
        opening.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*opening, size])
