"""The table of where each rank was, short enough to read however many there are."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

from megapar.monitor.whereabouts import Whereabouts

_MOST_ROWS = 32
_MOST_RUNS = 8


def table(answers: Mapping[int, Whereabouts], size: int, timed_out: bool) -> str:
    """Those that wait for nobody come first: after a time-out, they are what the rest wait for."""
    rows: defaultdict[tuple[bool, str], list[int]] = defaultdict(list)
    for rank in range(size):
        rows[_row(answers.get(rank))].append(rank)
    lines = []
    idle = sorted(rank for (waits, _), ranks in rows.items() if not waits for rank in ranks)
    if timed_out and idle:
        lines.append(f"Stuck, and waiting for no other rank: {named(idle)}.")
    elif timed_out:
        lines.append(
            "Every rank waits for another, so they make different calls or a link is down."
        )
    lines.append("Where each rank was:")
    ordered = sorted(rows.items(), key=lambda row: (row[0][0], len(row[1]), row[1]))
    lines += [f"  {named(ranks)}: {words}" for (_, words), ranks in ordered[:_MOST_ROWS]]
    if rest := ordered[_MOST_ROWS:]:
        lines.append(f"  and {sum(len(ranks) for _, ranks in rest)} more in {len(rest)} places")
    first = next((rank for rank in idle if rank in answers), None)
    if timed_out and first is not None:
        lines += [f"The innermost calls of rank {first}:", textwrap.dedent(answers[first].stack)]
    return "\n".join(lines).rstrip()


def named(ranks: Sequence[int]) -> str:
    """Return "rank 3", or "ranks 0-2, 5"."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    more = f", ... ({len(ranks)} in all)" if len(runs) > _MOST_RUNS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs[:_MOST_RUNS])}{more}"


def _row(answer: Whereabouts | None) -> tuple[bool, str]:
    if answer is None:
        return False, "no answer: stopped, cut off, or in a call that holds Python's lock"
    if answer.waits:
        return True, f"waits in {answer.waits}; {answer.place}"
    return False, answer.place
