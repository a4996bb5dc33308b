"""Free text as a bag of words: hashed, or as a sum of word vectors."""

import hashlib
import re
import unicodedata
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import InputError
from umbel.common.tables.charsets import open_bytes
from umbel.common.tables.table import Table

DEFAULT_TEXT_FEATURES = 8192
# The length of a hashed row. At 1, plain SGD needs a far higher rate than for other columns.
_NORM = 4.0
_WORD = re.compile(r"[^\W_]+")
# These change a note's meaning, though scikit-learn lists them as stop words.
_NEGATIONS = {"no", "not", "never", "none", "nor", "without", "cannot"}


@dataclass(frozen=True)
class Bag:
    # A SciPy CSR matrix with a row for each of the table's.
    weights: Any
    # With vectors, the matrix's columns are words.
    vectors: NDArray[np.float32] | None = None

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        chosen = self.weights[rows]
        return np.asarray(chosen.toarray() if self.vectors is None else chosen @ self.vectors)


def hashed_bag(table: Table, names: list[str], size: int) -> Bag:
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    hasher = HashingVectorizer(
        analyzer=_splitter(), n_features=size, alternate_sign=False, norm=None, dtype=np.float32
    )
    weights = _counts(table, names, hasher)
    weights.data[:] = 1
    return Bag(normalize(weights, copy=False) * np.float32(_NORM))


def vector_bag(table: Table, names: list[str], path: Path, size: int) -> Bag:
    from sklearn.feature_extraction.text import CountVectorizer

    split = _splitter()
    used = {word for name in names for text in _texts(table, name) for word in split(text)}
    known = _read_vectors(path, used, size)
    if not known:
        table.warn(f"{table.path}: none of its words is in {path}")
        known = {"": np.zeros(size, dtype=np.float32)}
    # Sorted, so that a row's sum is taken in the same order whatever the other rows hold.
    words = sorted(known)
    counter = CountVectorizer(analyzer=split, vocabulary=words, dtype=np.float32)
    return Bag(_counts(table, names, counter), np.stack([known[word] for word in words]))


def identify_vectors(path: Path) -> tuple[int, str]:
    """The dimension, and a checksum."""
    try:
        with open_bytes(path) as file:
            first = file.readline(2**20).split()
            file.seek(0)
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"data.vectors: {path} cannot be read: {error}") from None
    # word2vec and fastText files begin with the count of words and the dimension.
    has_counts = len(first) == 2 and all(part.isdigit() for part in first)
    size = int(first[1]) if has_counts else len(first) - 1
    if size < 1:
        raise InputError(f"{path}, line 1: expected a word and its numbers, separated by spaces")
    return size, checksum


def _splitter() -> Callable[[str], list[str]]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    ignored = ENGLISH_STOP_WORDS - _NEGATIONS

    def split(text: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        return [word for word in words if word not in ignored]

    return split


def _texts(table: Table, name: str) -> list[str]:
    pairs = zip(table.columns[name].texts.to_pylist(), table.is_missing(name), strict=True)
    return ["" if missing else text for text, missing in pairs]


def _counts(table: Table, names: list[str], counter: Any) -> Any:
    each = (counter.transform(_texts(table, name))[table.columns[name].codes] for name in names)
    counts = reduce(add, each)
    counts.sort_indices()
    return counts


def _read_vectors(path: Path, words: set[str], size: int) -> dict[str, NDArray[np.float32]]:
    known = {}
    with open_bytes(path) as file:
        for number, line in enumerate(file, 1):
            start, _, rest = line.partition(b" ")
            word = start.decode("utf-8-sig", "replace")
            if word not in words or word in known or (number == 1 and len(rest.split()) != size):
                continue
            parts = rest.split()
            # Some GloVe entries are phrases with spaces in them.
            if len(parts) > size and not re.fullmatch(rb"-?\d[\d.e-]*", parts[0]):
                continue
            try:
                known[word] = np.array(parts, dtype=np.float32).reshape(size)
                np.asarray_chkfinite(known[word])
            except ValueError:
                raise InputError(
                    f"{path}, line {number}: expected '{word}' and {size} numbers"
                ) from None
    return known
