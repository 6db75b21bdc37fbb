"""Time memory_search in 100,000 generated notes whose words follow Zipf's law."""

import itertools
import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import ferrule
from ferrule.builtin import memory

random.seed(0)
WORDS = ["".join(random.choices(string.ascii_lowercase, k=random.randint(4, 9))) for _ in range(20_000)]
WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))

with tempfile.TemporaryDirectory() as folder:
    notes = [" ".join(random.choices(WORDS, cum_weights=WEIGHTS, k=25)) for _ in range(100_000)]
    Path(folder, "notes.txt").write_text("\n\n".join(notes))
    with ferrule.Runtime(
        memory.skill(Path(folder, "memory.sqlite")), policy=ferrule.Policy("bypass")
    ) as runtime:
        session, start = runtime.session(), time.perf_counter()
        print(
            session.call_sync("memory_import_goose", {"folder": folder}).text,
            f"{time.perf_counter() - start:.1f} s",
        )
        for length in (1, 3, 8):
            times, found = [], 0
            for note in random.sample(notes, 100):
                query, start = " ".join(random.sample(note.split(), length)), time.perf_counter()
                result = session.call_sync("memory_search", {"query": query})
                times.append((time.perf_counter() - start) * 1e3)
                found += note in result.text
            median, slowest = statistics.median(times), max(times)
            print(
                f"{length} words: median {median:.1f} ms, slowest {slowest:.0f} ms;"
                f" its note in the top ten: {found}%"
            )
