"""What to tell a model whose confined command has failed. These go by the output, and decide nothing."""

import re

_READ_ONLY = re.compile(r"read-?only (file system|database)|EROFS|Device or resource busy", re.IGNORECASE)
_FROM_GIT = re.compile(r"\bgit\b|^fatal: ", re.MULTILINE)
_LEFT_BY_GIT = re.compile(
    r"unable to (?:unlink(?: old)?|create file) (.+): (?:Read-only|Device or resource busy)"
)
_NO_NETWORK = re.compile(
    r"network is unreachable|could not resolve|couldn't connect|failed to connect|connection refused"
    r"|name resolution|name or service not known|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED|dial tcp",
    re.IGNORECASE,
)


def left_by_git(output: str) -> str:
    """Return a note if git, run by a script, has moved to a commit without changing all of its files."""
    names = _LEFT_BY_GIT.findall(output)
    if not names:
        return ""
    return (
        f"git could not change the protected {', '.join(names[:10])}, so the files do not match HEAD. "
        "Do not commit that difference. Run git restore on them, which asks the user."
    )


def hints(
    output: str, has_failed: bool, write: bool, network: bool, closed_histories: list[str]
) -> list[str]:
    found = []
    if closed_histories and has_failed and _FROM_GIT.search(output):
        found += [f"{concern}, so it was closed." for concern in closed_histories[:3]]
        found.append("To open it, name git in the command. The user is asked.")
    elif _READ_ONLY.search(output):
        if write:
            found.append(
                "Protected files, and all outside the workspace and /tmp, are read-only. "
                "Try write_file, or unconfined=true."
            )
        else:
            found.append("The workspace is read-only. To change it, set write=true.")
    if not network and _NO_NETWORK.search(output):
        found.append("There is no network, and localhost is this conversation's own. Set network=true.")
    if has_failed and "can only add regular files" in output:
        found.append("git cannot add a secret file or a denied path. Name the files to add.")
    if has_failed and "Permission denied" in output:
        found.append("Secret files and denied paths cannot be opened by a confined command.")
    return found
