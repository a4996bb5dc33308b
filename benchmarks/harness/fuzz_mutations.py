"""Changes that keep an input's outer layers sound, so that the inner parsers are reached."""

import json
import math
import struct
from random import Random
from typing import Any

import atheris

WHOLES = [0, 1, 2, 3, 7, 8, 30, 31, 32, 33, 255, 2**16, 2**24, 2**31 - 1, 2**32 - 1, 2**39, 2**62]
REALS = [0.0, -1.0, 0.5, 5e-324, 1e-40, 1e19, 3e38, 1e300, math.inf, -math.inf, math.nan]
WORDS = [
    *("", "0", "é", "arrays", "metrics", "umbel", "umbel.z", "umbel.raw", "numpy.ndarray"),
    *("a0", "b1", "f0", "m0", "n1", "o0", "s1", "bool", "int64", "bfloat16", "float16", "float64"),
    *("dict", "value", "tensor", "bytes", "BOOL", "U8", "U16", "F64", "C64", "F8_E4M3", "F4"),
]
# Stands for a nesting too deep for `json.dumps` to write.
_DEEP = "<deep>"


def mutate_bytes(data: bytes, rng: Random) -> bytes:
    if rng.random() < 0.3 or not data:
        return atheris.Mutate(data, len(data) + 64)
    with_limits = {"<B": [n for n in WHOLES if n < 256], "<I": [n for n in WHOLES if n < 2**32]}
    with_limits |= {"<f": [x for x in REALS if x != 1e300], "<d": REALS}
    form = rng.choice(list(with_limits))
    patch = (
        rng.randbytes(1) if rng.random() < 0.3 else struct.pack(form, rng.choice(with_limits[form]))
    )
    # Lengths and settings come first, and most lengths must stay as they are.
    place = rng.randrange(min(len(data), rng.choice([24, 128, len(data)])))
    return (data[:place] + patch + data[place + len(patch) :])[: len(data)]


def mutate_text(text: str, rng: Random) -> str:
    if rng.random() < 0.5:
        return rng.choice(WORDS)
    return mutate_bytes(text.encode(errors="replace"), rng).decode(errors="replace")


def mutate_json(text: str, rng: Random) -> str:
    if rng.random() < 0.1:
        return mutate_text(text, rng)
    changed = json.dumps(_mutate_node(json.loads(text), rng), separators=(",", ":"))
    depth = rng.choice([300, 900, 2000])
    opening, closing = rng.choice([("[", "]"), ('{"dict":{"a":', "}}")])
    return changed.replace(f'"{_DEEP}"', opening * depth + '{"value":0}' + closing * depth, 1)


def _mutate_node(node: Any, rng: Random) -> Any:
    if isinstance(node, dict | list) and node and rng.random() < 0.93:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        key, choice = rng.choice(keys), rng.random()
        if choice < 0.05:
            del node[key]
        elif choice < 0.1:
            node[key] = node[rng.choice(keys)]
        elif choice < 0.15 and isinstance(node, dict):
            node[rng.choice([mutate_text(key, rng), "\ud800"])] = node.pop(key)
        else:
            node[key] = _mutate_node(node[key], rng)
        return node
    if isinstance(node, str) and rng.random() < 0.5:
        return mutate_text(node, rng)
    others = [None, True, -1, 10**400, [], {}, [node], {"a": node}, [0, 2**62, 2**62], "\ud800"]
    return rng.choice(rng.choice([WHOLES, REALS, WORDS, [*others, _DEEP]]))
