"""What is hidden in the workspace is hidden in git's history. Every repository here is the test's own."""

import os
import subprocess
import sys

import pytest
from support import program

from ferrule.builtin.shell import git_history, git_store
from ferrule.testing import ScriptedApprover
from ferrule.workspace import survey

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


@pytest.fixture
def sh(root, put, monkeypatch):
    """Runs the user's own commands, in a repository with one commit."""
    program("git")
    config = put("../home/.gitconfig", "[user]\nname = Tester\nemail = t@example.com\n")
    monkeypatch.setenv("HOME", str(config.parent))
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))

    def sh(command):
        done = subprocess.run(["bash", "-ec", command], cwd=root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    sh(f"git init -q && echo plain > a.txt && {COMMIT}")
    return sh


async def bash(client, command, **flags):
    return await client.call("bash", command=command, **flags)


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
    assert "plain" in (await bash(client, DUMP)).text
    sh(history)
    assert "hush" in sh(f"({DUMP}) 2>&1 | tr -cd '[:print:]'")
    fresh = await connect(deny=["read_file(plans/**)"], ask=["read_file(lib/drafts/**)"])
    for each in (client, fresh):
        shown = (await bash(each, DUMP)).value
        assert "plain" in shown and "hush" not in shown
    for command in ("git status", "git diff", "git log -p --all"):
        result = await bash(client, command)
        assert not result.is_error and "hush" not in result.text, result.text
    assert not await commits_unasked(client)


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


async def test_everyday_git_works_and_follows_the_repository(connect, sh, monkeypatch):
    monkeypatch.setattr(survey, "SETTLED_NS", 0)
    sh(f"{SECRET}; {COMMIT}; git gc -q; echo more >> a.txt")
    client = await connect("plan")
    for change in ("true", "git add a.txt", COMMIT, "git gc -q; echo again >> a.txt"):
        sh(change)
        for command in (
            "git status",
            "git log --oneline",
            "git diff",
            "git diff HEAD",
            "git show HEAD:a.txt",
        ):
            assert (await bash(client, f"{command}; echo")).text == sh(command)
    assert "of a secret or denied file is hidden" in (await bash(client, "git cat-file -p HEAD:.env")).text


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
    assert "hush" not in result.value and "name git in the command and set write=true" in result.text
    assert sh(f"rm made; {state}") == before
    assert (await client.call("read_file", path=".git/lfs/a")).refused
    assert (await client.call("grep", pattern="hush", path=".git/lfs")).text == "No matches."


@pytest.mark.parametrize("fault", ["too large", "too slow", "no git", "damaged"])
async def test_a_store_that_cannot_be_copied_is_closed(connect, sh, put, monkeypatch, fault):
    sh(f"{SECRET}; {COMMIT}")
    if fault == "too large":
        monkeypatch.setattr(git_history, "MAX_COPY_BYTES", 1)
    elif fault == "too slow":
        monkeypatch.setattr(git_store, "TIMEOUT", 0)
    elif fault == "no git":
        monkeypatch.setattr(git_store, "trusted_program", lambda _: None)
    else:
        put(".git/index", "damaged")
    client = await connect()
    result = await bash(client, f"{DUMP} git log")
    assert "hush" not in result.text and "so it was closed" in result.text and "write=true" in result.text
    assert (await bash(client, "cat a.txt")).text == "plain" and not await commits_unasked(client)


async def test_the_search_runs_nothing_that_the_repository_names(client, sh, root, put):
    sh(f"{SECRET}; {COMMIT}")
    hook = put(".git/hooks/post-index-change", f"#!/bin/sh\ntouch {root}/ran; exit 1\n")
    hook.chmod(0o755)
    sh(f"git config core.fsmonitor {hook}; git config core.repositoryformatversion 99")
    assert "is hidden" in (await bash(client, DUMP)).text and not (root / "ran").exists()


async def test_a_copy_takes_nothing_from_another_store(client, sh):
    sh(f"git clone -q . ../outside; (cd ../outside; echo hush > b; {COMMIT}; git gc -q); {SECRET}; {COMMIT}")
    sh("echo $PWD/../outside/.git/objects > .git/objects/info/alternates")
    sh("ln -s $PWD/../outside/.git/objects/pack/* .git/objects/pack")
    assert "hush" not in (await bash(client, DUMP)).value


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


async def test_a_checkout_that_leaves_a_protected_file_behind_is_an_error(connect, sh):
    sh(f"echo old > .gitlab-ci.yml; {COMMIT}; git checkout -qb next; echo new > .gitlab-ci.yml; {COMMIT}")
    result = await bash(await connect("accept_edits"), "git checkout -q -", write=True)
    assert result.is_error and "could not change the protected '.gitlab-ci.yml'" in result.text
