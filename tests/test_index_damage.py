"""A damaged `.idx` is refused, unless it is still a true index of its `.bin`."""

import itertools
import random
import struct

from megapar import ConfigError, llm
from tests.test_datasets import CODES, counting

LETTERS = dict(zip(CODES.values(), "BbhiqdfH", strict=True))


def sequences_in(idx, tokens):
    """Return what the two files hold by the format's description, or None if they break it."""
    try:
        magic, version, code, count, bounds = struct.unpack_from("<9sQBQQ", idx)
        tables = struct.unpack_from(f"<{count}i{count + bounds}q", idx, 34)
        width = struct.calcsize(LETTERS[code])
    except (struct.error, KeyError):
        return None
    lengths, offsets, firsts = tables[:count], tables[count : 2 * count], tables[2 * count :]
    ends = (0, *itertools.accumulate(length * width for length in lengths))
    is_sound = (
        (magic, version) == (b"MMIDIDX\0\0", 1)
        and len(idx) - 34 - 12 * count - 8 * bounds in (0, count)
        and all(length >= 0 for length in lengths)
        and (*offsets, len(tokens)) == ends
        and (firsts[:1], firsts[-1:], sorted(firsts)) == ((0,), (count,), list(firsts))
    )
    return [tokens[start:stop] for start, stop in itertools.pairwise(ends)] if is_sound else None


def test_random_damage(tmp_path):
    prefix = counting(tmp_path / "a", sequences=5)
    whole, tokens = (prefix.with_suffix(end).read_bytes() for end in (".idx", ".bin"))
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        at = rng.randrange(len(whole) + 1)
        byte = rng.choice([b"\0", b"\1", b"\3", b"\x7f", b"\x80", b"\xff"])
        new = byte * rng.choice([0, 1, 1, 1, 4, 5, 8])
        idx = whole[:at] + new + whole[at + rng.choice([len(new), len(new), 0, 8, len(whole)]) :]
        prefix.with_suffix(".idx").write_bytes(idx)
        try:
            found = [sequence.tobytes() for sequence in llm.IndexedDataset(prefix)]
            accepted += idx != whole
        except ConfigError:
            found = None
        assert found == sequences_in(idx, tokens), idx
    assert accepted
