"""This module limits a command's memory and processes, far above what a real build needs."""

from contextlib import suppress

MAX_PROCESSES = 4096
MAX_THREADS = 32_768
MEMORY_SHARE = 0.8
# This has the kernel limit the threads, and kill the command first if memory runs out.
LINUX_PREAMBLE = f"{{ ulimit -u {MAX_THREADS}; echo 1000 >/proc/self/oom_score_adj; }} 2>/dev/null; "


def exceeded(pid: int) -> str:
    """Return a note on the limit that a process's descendants exceed, or an empty string.

    Memory is measured, since a limit on address space would stop Java, Node and sanitizers from starting.
    """
    import psutil

    try:
        processes = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return ""
    if len(processes) > MAX_PROCESSES:
        return f"It was stopped for running over {MAX_PROCESSES:,} processes."
    used = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            used += memory.rss - getattr(memory, "shared", 0)
    allowed = psutil.virtual_memory().total * MEMORY_SHARE
    if used > allowed:
        return f"It was stopped for using over {allowed / 2**30:.1f} GiB of memory."
    return ""
