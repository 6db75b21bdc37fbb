"""Choose which waiting tasks a process starts, so that no caller holds up another."""

from collections import Counter
from collections.abc import Collection, Sequence

from ferrule.ext.tasks.table import Row

RUNNING_PER_CALLER = 64
RUNNING_PER_QUEUE = 256
ASKING_PER_CALLER = 1000


def choose(ready: Sequence[Row], claimed: Sequence[Row], asking: Collection[str]) -> list[str]:
    """Return the ids of the ready tasks to start, beside those that this process has claimed.

    Tasks that are `asking` a person hold no slot. Free slots go to the callers who hold the fewest, and a
    caller who holds none gets one even if none is free.
    """
    working = [row for row in claimed if row.id not in asking]
    asking_by_owner = Counter(row.owner for row in claimed if row.id in asking)
    by_queue = Counter(row.queue for row in working)
    by_queue_and_owner = Counter((row.queue, row.owner) for row in working)
    ranked = []  # A task's rank is how many slots its caller would hold in its queue, if it started.
    for row in ready:
        by_queue_and_owner[row.queue, row.owner] += 1
        rank = by_queue_and_owner[row.queue, row.owner]
        if rank <= RUNNING_PER_CALLER and asking_by_owner[row.owner] < ASKING_PER_CALLER:
            ranked.append((rank, row))
    chosen = []
    for rank, row in sorted(ranked, key=lambda pair: pair[0]):
        if rank == 1 or by_queue[row.queue] < RUNNING_PER_QUEUE:
            by_queue[row.queue] += 1
            chosen.append(row.id)
    return chosen
