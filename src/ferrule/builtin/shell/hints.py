"""This module explains a confined command's failure to the model. Hints never affect a permission."""

import re

_READ_ONLY = re.compile(
    r"read-?only (file system|database)|EROFS|EBUSY|Device or resource busy", re.IGNORECASE
)
_FROM_GIT = re.compile(r"\bgit\b|^fatal: ", re.MULTILINE)
_GIT_CANNOT_WRITE = re.compile(
    r"unable to (?:unlink(?: old)?|create file) (.+): (?:Read-only|Device or resource busy)"
)
_NO_NETWORK = re.compile(
    r"network is unreachable|could not resolve|couldn't connect|failed to connect|connection refused"
    r"|name resolution|name or service not known|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED|dial tcp",
    re.IGNORECASE,
)


def stale_files_note(stale_files: list[str], output: str) -> str:
    """Return a note on the files that git failed to update, or an empty string if there are none.

    git's own warnings count too, because the index shows nothing if a script has gone on to stage the files.
    """
    names = [f"'{name}'" for name in stale_files] or _GIT_CANNOT_WRITE.findall(output)
    if not names:
        return ""
    return (
        f"git could not change the protected {', '.join(names[:10])}, so the files do not match HEAD. "
        "Do not commit that difference. Run git restore on them, which asks the user."
    )


def from_output(
    output: str, has_failed: bool, write: bool, network: bool, hidden_histories: list[str]
) -> list[str]:
    """Return the hints that a command's output suggests."""
    notes = []
    if hidden_histories and has_failed and _FROM_GIT.search(output):
        notes += [f"{reason}, so its history was hidden." for reason in hidden_histories[:3]]
        notes.append("To read it, name git in the command. The user is asked.")
    elif _READ_ONLY.search(output):
        if write:
            notes.append(
                "Protected and secret files, and all outside the workspace and /tmp, cannot be changed or "
                "deleted. Try write_file, or unconfined=true."
            )
        else:
            notes.append("The workspace is read-only. To change it, set write=true.")
    if not network and _NO_NETWORK.search(output):
        notes.append("There is no network, and localhost is this conversation's own. Set network=true.")
    if has_failed and "can only add regular files" in output:
        notes.append("git cannot add a secret file or a denied path. Name the files to add.")
    if has_failed and "Permission denied" in output:
        notes.append("Secret files and denied paths cannot be opened by a confined command.")
    return notes
