"""Decodes records. The server checks files with the same code, so what it accepts will decode."""

import json
from typing import Any

import msgspec

_decode_strict_json = msgspec.json.Decoder().decode


def decode_json(record: bytes | memoryview) -> Any:
    try:
        return _decode_strict_json(record)
    except ValueError:
        # Python itself writes NaN, Infinity and lone surrogates, so real corpora have them.
        return json.loads(str(record, "utf-8"))
