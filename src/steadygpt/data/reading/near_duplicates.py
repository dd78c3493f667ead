"""Finding the documents that are nearly the same as an earlier one, by MinHash.

A document is taken as the set of its runs of words. The share of places at which two documents'
signatures agree estimates the share of runs that they have in common. Only documents that agree on
a whole band of their signatures are compared, so the time is linear.
"""

import hashlib
import re
import sqlite3

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

SHINGLE_WORDS = 5  # in one run
# With 16 bands of 8, a pair that shares 80% of its runs is compared 95% of the time, and one that
# shares 90% always.
BANDS = 16
BAND_SIZE = 8
NEAR_SIMILARITY = 0.8

# A word, or one character of Chinese or Japanese, which use no spaces.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\w+")


class NearDuplicates:
    """The signatures of the documents that have been kept so far, in a scratch database."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(
            """
            CREATE TABLE signatures (signature BLOB);
            CREATE TABLE bands (band INTEGER PRIMARY KEY, document INTEGER);
            """
        )

    def is_repeat(self, text: str) -> bool:
        """Tell whether a text is nearly the same as an earlier one. If not, remember it."""
        words = _WORD.findall(text.lower())
        if not words:
            return False
        signature = _signature_of(words)  # a MinHash: similar texts agree in most of its numbers
        band_hashes = [_hash_of(band) for band in signature.reshape(BANDS, BAND_SIZE)]

        # A band is a slice of a signature. Only an earlier document with an equal band is likely
        # to be similar, so only those documents are compared.
        candidates = self._database.execute(
            "SELECT signature FROM signatures WHERE rowid IN "
            f"(SELECT document FROM bands WHERE band IN ({','.join('?' * BANDS)}))",
            band_hashes,
        )
        for (candidate,) in candidates:
            similarity = np.mean(signature == np.frombuffer(candidate, np.uint32))
            if similarity >= NEAR_SIMILARITY:
                return True

        # The text is new, so store its signature and its bands.
        added = self._database.execute("INSERT INTO signatures VALUES (?)", (signature.tobytes(),))
        rows = [(band_hash, added.lastrowid) for band_hash in band_hashes]
        self._database.executemany("INSERT OR IGNORE INTO bands VALUES (?, ?)", rows)
        return False


def _signature_of(words: list[str]) -> NDArray[np.uint32]:
    """Return the MinHash of a text's overlapping runs of words, as (BANDS * BAND_SIZE,) numbers."""
    run_count = max(1, len(words) - SHINGLE_WORDS + 1)  # a very short text is one run
    runs = [" ".join(words[start : start + SHINGLE_WORDS]) for start in range(run_count)]
    minhash = RMinHash(num_perm=BANDS * BAND_SIZE, seed=0)
    minhash.update(runs)
    return np.array(minhash.digest(), np.uint32)


def _hash_of(band: NDArray[np.uint32]) -> int:
    """Hash a band to seven bytes, which fit SQLite's signed integers."""
    return int.from_bytes(hashlib.blake2b(band.tobytes(), digest_size=7).digest())
