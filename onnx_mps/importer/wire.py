"""Cuts the big tensors out of a serialised model before protobuf parses it.

Parsing them would hold every weight three times: in the file's bytes, in the proto and in torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message

BIG = 4096  # bytes

# For each message that can hold tensors: field number to the message in that field.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_PAYLOADS = (4, 9)  # packed float_data and raw_data, which are the same little-endian bytes
_FIXED_WIDTHS = {1: 8, 5: 4}
_DEEPEST = 100  # protobuf's own limit


class TruncatedError(DecodeError):
    pass


def without_payloads(buffer: Any, stand_in: Callable[[int, int], bytes]) -> bytes:
    """The serialised model without the bytes of its big tensors.

    `stand_in(offset, length)` gives the serialised tensor fields that take a payload's place.
    """

    def copy(message: str, start: int, end: int, depth: int) -> bytes:
        if depth > _DEEPEST:
            raise RecursionError
        parts, copied_to, at, last = [], start, start, b""
        while at < end:
            field_start = at
            tag, at = _read_varint(buffer, at, end)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == 0:
                _, at = _read_varint(buffer, at, end)
                continue
            if wire_type != 2 and wire_type not in _FIXED_WIDTHS:
                raise DecodeError
            length, body = _read_varint(buffer, at, end) if wire_type == 2 else (_FIXED_WIDTHS[wire_type], at)
            at = body + length
            if at > end:
                raise TruncatedError
            if length < BIG:
                continue
            if message == "tensor" and number in _PAYLOADS:
                # At the end, where it overrides a `data_location` that the tensor spells out.
                replacement, last = b"", stand_in(body, length)
            elif child := _CHILDREN[message].get(number):
                inner = copy(child, body, at, depth + 1)
                replacement = varint(tag) + varint(len(inner)) + inner
            else:
                continue
            parts += [buffer[copied_to:field_start], replacement]
            copied_to = at
        return b"".join([*parts, buffer[copied_to:end], last])

    return copy("model", 0, len(buffer), 0)


def _read_varint(buffer: Any, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise TruncatedError
        byte = buffer[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def mend_text(message: Any) -> None:
    """Escape the strings that are not UTF-8, such as a name in Latin-1, for which protobuf would give bytes."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for child in [value] if isinstance(value, Message) else value:
                mend_text(child)
        elif field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        elif isinstance(value, bytes):
            setattr(message, field.name, _escaped(value))
        elif bytes in map(type, value):
            value[:] = [_escaped(text) if isinstance(text, bytes) else text for text in value]


def _escaped(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
