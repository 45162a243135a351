"""The gate's fingerprint, as docs/sync.md and docs/comparison.md specify it. Run it to check vectors.json."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import xxhash


def encode_value(value):
    match value:
        case None | True | False:
            return {None: b"n", True: b"t", False: b"f"}[value]
        case str():
            return b"s" + len(value.encode()).to_bytes(4) + value.encode()
        case list():
            return b"[" + b"".join(map(encode_value, value)) + b"]"
        case dict():
            members = (encode_value(key) + encode_value(value[key]) for key in sorted(value, key=str.encode))
            return b"{" + b"".join(members) + b"}"
        case datetime():
            millis = (value - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)
            return b"@" + millis.to_bytes(8, signed=True)
    sign, digits, exponent = value.as_tuple()
    significant = "".join(map(str, digits)).rstrip("0")
    return f"#{'-' * sign}{significant}e{exponent + len(digits) - len(significant)};".encode() if significant else b"#0;"


def compute_fingerprint(text, routing=None, uncompared=(), instants=()):
    """`uncompared` and `instants` name fields at the top level."""
    document = json.loads(text, parse_int=Decimal, parse_float=Decimal)
    document = {key: datetime.fromisoformat(v) if key in instants else v for key, v in document.items() if key not in uncompared}
    return xxhash.xxh3_128_hexdigest(encode_value(document) + (encode_value(routing) if routing else b""))


if __name__ == "__main__":
    vectors = json.loads(Path(__file__).with_name("vectors.json").read_text())
    for vector in vectors:
        expected, text = vector.pop("fingerprint"), vector.pop("document")
        if (actual := compute_fingerprint(text, **vector)) != expected:
            raise SystemExit(f"{text}: expected {expected}, got {actual}")
    print(f"{len(vectors)} fingerprints match")
