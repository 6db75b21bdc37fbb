"""Bounds on a command's memory and processes, far above what a real build takes."""

from contextlib import suppress

MAX_PROCESSES = 4096
MAX_THREADS = 32_768
MEMORY_SHARE = 0.8
# The kernel enforces the first at once, and the second makes the command its first choice if memory runs out.
LINUX_PREAMBLE = f"{{ ulimit -u {MAX_THREADS}; echo 1000 >/proc/self/oom_score_adj; }} 2>/dev/null; "


def exceeded(pid: int) -> str:
    """Return which limit a process and its descendants are over, or nothing.

    This measures them, since a limit on address space would stop Java, Node and the sanitizers from starting.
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
    return f"It was stopped for using over {allowed / 2**30:.1f} GiB of memory." if used > allowed else ""
