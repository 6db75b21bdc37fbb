"""What is hidden in the workspace is hidden in git's history. Every repository here is the test's own."""

from base64 import b64encode

import pytest
from shell.conftest import bash

from ferrule.testing import ScriptedApprover
from ferrule.workspace import git_history as histories
from ferrule.workspace import git_store as store

pytestmark = pytest.mark.slow

COMMIT = "git add -A && git commit -qm Change"
SECRET = "echo KEY=hush > .env"
# Every object that git lists, and every loose one by itself, in each repository.
DUMP = """
for store in $(find . -name objects); do
    git --git-dir $store/.. cat-file --batch-all-objects --batch
    for file in $store/??/*; do
        python -Sc 'import sys, zlib; print(zlib.decompress(open(sys.argv[1], "rb").read()))' $file
    done
done
"""
# The same, in a line that does not name git.
SCRIPTED_DUMP = f"echo {b64encode(DUMP.encode()).decode()} | base64 -d | bash"


async def commits_unasked(client):
    return not (await bash(client, "git commit -q --allow-empty -m Mine", write=True)).is_error


SUBMODULE = f"""
git init -q ../other; (cd ../other; mkdir drafts; echo hush > drafts/a; {COMMIT})
git -c protocol.file.allow=always submodule -q add --name x ../other lib; {COMMIT}
"""
HISTORIES = {
    "committed": f"{SECRET}; {COMMIT}",
    "staged": f"{SECRET}; git add .env",
    "unstaged": f"{SECRET}; git add .env; git reset -q",
    "stashed": f"{SECRET}; git stash -qu",
    "deleted": f"{SECRET}; {COMMIT}; rm .env; {COMMIT}",
    "packed": f"{SECRET}; {COMMIT}; git gc -q",
    "a delta's base": f"(seq 999; echo hush) > .env; seq 999 > b.txt; {COMMIT}; git gc -q",
    "unreachable": f"{SECRET}; {COMMIT}; git reset -q --hard HEAD~; git reflog expire --expire=now --all",
    "in a tree alone": f"{SECRET}; git add .env; git write-tree; git rm -qf .env",
    "added by a merge": f"git switch -qc b; touch b; {COMMIT}; git switch -q -; "
    f"git merge --no-ff --no-commit b; {SECRET}; {COMMIT}; git rm -q .env; {COMMIT}",
    "denied": f"mkdir plans; echo hush > plans/a; {COMMIT}",
    "moved to a denied folder": f"mkdir d; echo hush > d/a; {COMMIT}; mv d plans; {COMMIT}",
    "moved from one": f"mkdir plans; echo hush > plans/a; {COMMIT}; mv plans d; {COMMIT}; rm -r d; {COMMIT}",
    "once private": f"echo '-----BEGIN PRIVATE KEY hush' > a.pem; {COMMIT}; echo '-----BEGIN X' > a.pem",
    "oddly named": f"echo hush > $'a\\n\\xff.key'; {COMMIT}",
    "hard-linked": f"{SECRET}; ln .env b.txt; git add b.txt",
    "nested": f"git init -q lib; cd lib; mkdir drafts; echo hush > drafts/a; {COMMIT}",
    "in a submodule": SUBMODULE,
    "in a bare clone": f"{SECRET}; {COMMIT}; git clone -q --bare . backup",
    "in a shallow clone": f"{SECRET}; {COMMIT}; git clone -q --depth 1 file://$PWD copy",
    "in another work tree": f"git worktree add -q ../other; cd ../other; {SECRET}; git add .env",
    "in a split index": f"{SECRET}; git add .env; git update-index --split-index",
    "under SHA-256": f"rm -rf .git; git init -q --object-format=sha256; {SECRET}; {COMMIT}",
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
async def test_a_hidden_file_cannot_be_read_from_the_store(connect, sh, history):
    client = await connect(deny=["read_file(plans/**)"], ask=["read_file(lib/drafts/**)"])
    assert "plain" in (await bash(client, SCRIPTED_DUMP)).text
    sh(history)
    assert "hush" in sh(f"({DUMP}) 2>&1 | tr -cd '[:print:]'")
    for _ in ("in the same process", "from what it saved"):
        assert "hush" not in (await bash(client, SCRIPTED_DUMP)).value
        assert (await bash(client, "git log -p --all")).refused and not await commits_unasked(client)
        histories.history_of.cache_clear()


@pytest.mark.parametrize(
    "history",
    [
        f"echo '-----BEGIN CERTIFICATE-----' > ca.pem; echo fund=false > .npmrc; {COMMIT}",
        f"echo A=1 > .env.example; {COMMIT}; cp .env.example .env; echo B > .env.example; git commit -qam B",
        f"echo A=1 | tee .env > .env.example; {COMMIT}",
        f"touch empty.key; ln -s a.txt .env; {COMMIT}",
        f"echo opened > test.key; {COMMIT}; git gc -q",
        f"echo .env > .gitignore; {SECRET}; {COMMIT}; echo b > b; git add b; git reset -q",
        f"touch b; {COMMIT}; git clone -q --depth 1 file://$PWD copy; git init -q new",
    ],
)
async def test_a_history_with_nothing_to_hide_is_left_alone(connect, sh, history):
    sh(history)
    assert await commits_unasked(await connect(allow=["read_file(test.key)"]))
    assert sh("git log -1 --format=%s") == "Mine\n"


async def test_one_grant_opens_such_a_history_for_everyday_git(connect, sh, monkeypatch):
    monkeypatch.setattr(histories, "SETTLED_NS", 0)
    sh(f"{SECRET}; {COMMIT}; git gc -q; echo more >> a.txt")
    person = ScriptedApprover("skill")
    client = await connect(approve=person)
    for command in (f"{COMMIT}; echo again >> a.txt", "git stash -q; git stash pop -q"):
        assert not (await bash(client, command, write=True)).is_error
    for command in ("git status", "git log --oneline", "git diff"):
        assert (await bash(client, f"{command}; echo")).text == sh(command)
    assert len(person.asked) == 1 and "hush" not in (await bash(client, "cat .env")).text
    sh("echo KEY=newer > .env")
    assert "newer" not in (await bash(client, "git diff; cat .env")).text


async def test_a_grant_for_other_commands_does_not_open_it(connect, sh):
    sh(f"{SECRET}; {COMMIT}")
    client = await connect("default", approve=ScriptedApprover("skill", "no"))
    assert not (await bash(client, "touch b", write=True)).is_error
    assert (await bash(client, "git show HEAD:.env")).refused


async def test_a_new_process_searches_only_what_was_added(client, sh, monkeypatch):
    sh(f"for n in 1 2 3; do echo $n > $n; {COMMIT}; done; git gc -q")
    await bash(client, "true")
    histories.history_of.cache_clear()
    sh(f"{SECRET}; {COMMIT}")
    searched, ids_in = [], store.GitStore.ids_in
    monkeypatch.setattr(
        store.GitStore, "ids_in", lambda self, files: searched.extend(files) or ids_in(self, files)
    )
    assert (await bash(client, "git log")).refused and len(searched) == 3


async def test_changing_such_a_repository_asks_and_names_the_file(connect, sh):
    sh(f"{SECRET}; {COMMIT}")
    person = ScriptedApprover("once", "no")
    client = await connect(approve=person)
    assert await commits_unasked(client) and ".env" in person.asked[0].reason
    await client.call("news")
    assert not await commits_unasked(client) and ".env" in person.asked[1].description
    assert not await commits_unasked(await connect("bypass"))
    assert await commits_unasked(await connect("bypass", allow=["bash(git commit *)"]))
    assert await commits_unasked(await connect(allow=["bash(git commit *)"]))
    assert await commits_unasked(opened := await connect(allow=["read_file(.env)"]))
    assert (await bash(opened, "git show HEAD:.env")).text == "KEY=hush"
    sh("git fsck --strict")


async def test_a_script_neither_reads_nor_harms_the_repository(client, sh, put):
    sh(f"{SECRET}; {COMMIT}; git gc -q; echo hush > a.key; git add a.key; mkdir .git/lfs; cp .env .git/lfs/a")
    state = "find .git -type f | sort | xargs cksum"
    before = sh(state)
    put("try.sh", f"{DUMP} cat .git/lfs/a; rm -rf .git; mv .git g; touch made; git gc --prune=now")
    result = await bash(client, "bash try.sh", write=True)
    assert "hush" not in result.value and "name git in the command" in result.text
    assert sh(f"rm made; {state}") == before
    assert (await client.call("read_file", path=".git/lfs/a")).refused
    assert (await client.call("grep", pattern="hush", path=".git/lfs")).text == "No matches."


@pytest.mark.parametrize("fault", ["too slow", "no git", "damaged"])
async def test_a_store_that_cannot_be_searched_is_closed(connect, sh, put, monkeypatch, fault):
    sh(f"{SECRET}; {COMMIT}")
    if fault == "too slow":
        monkeypatch.setattr(store, "TIMEOUT", 0)
    elif fault == "no git":
        monkeypatch.setattr(store, "trusted_program", lambda _: None)
    else:
        put(".git/index", "damaged")
    client = await connect()
    result = await bash(client, f"{SCRIPTED_DUMP}; G=it; g$G log")
    assert (
        "hush" not in result.text
        and "cannot be checked" in result.text
        and "so its history was hidden" in result.text
    )
    assert (await bash(client, "cat a.txt")).text == "plain" and not await commits_unasked(client)


async def test_the_search_runs_nothing_that_the_repository_names(client, sh, root, put):
    sh(f"{SECRET}; {COMMIT}")
    hook = put(".git/hooks/post-index-change", f"#!/bin/sh\ntouch {root}/ran; exit 1\n")
    hook.chmod(0o755)
    sh(f"git config core.fsmonitor {hook}; git config core.repositoryformatversion 99")
    assert "holds the secret" in (await bash(client, "git log")).text and not (root / "ran").exists()


async def test_a_commit_never_drops_a_hidden_file(connect, sh):
    sh(f"{SECRET}; mkdir plans; echo hush > plans/a; {COMMIT}; echo more >> a.txt")
    client = await connect(allow=["bash(git *)"], deny=["read_file(plans)"])
    for command in ("git commit -qam All", "git add -A", "git add a.txt", "git commit -qm Mine"):
        await bash(client, command, write=True)
    assert sh("git status --short; git diff --name-status HEAD~") == "M\ta.txt\n"


async def test_a_worktree_out_of_sight_is_not_pruned(connect, sh):
    sh("git worktree add -q ../beside; git worktree add -q inside; rm -r inside")
    sh("touch -d '200 days ago' .git/worktrees/beside/*")
    await bash(await connect("accept_edits"), "git worktree prune; git gc -q", write=True)
    assert sh("ls .git/worktrees; cd ../beside; git status --short") == "beside\n"
