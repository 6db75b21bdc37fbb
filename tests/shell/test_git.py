"""Each git command works whole, or asks first. Every repository here is the test's own."""

from contextlib import AsyncExitStack

import pytest

import ferrule
from ferrule import Policy
from ferrule.builtin.shell import skill
from ferrule.testing import Client, ScriptedApprover

pytestmark = pytest.mark.slow

COMMIT = "git add -A && git commit -qm Change"
CI = ".github/workflows/ci.yml"
STATE = "git status --short; git for-each-ref; git stash list; cat .git/HEAD .git/config; cat .github/*/*"


async def write(client, command, **flags):
    return await client.call("bash", command=command, write=True, **flags)


@pytest.fixture
def branches(sh):
    """Of the branches, `ci` changes a protected file, `new` adds one and `plain` does neither."""
    sh(f"mkdir -p .github/workflows; echo v1 > {CI}; {COMMIT}")
    for name, change in [("ci", f"echo v2 > {CI}"), ("new", "echo {} > .mcp.json"), ("plain", "echo b > b")]:
        sh(f"git checkout -qb {name}; {change}; {COMMIT}; git checkout -q main")
    sh("git clone -q --bare . ../origin; git -C ../origin branch remote; git remote add origin ../origin")
    sh("git fetch -q origin")


@pytest.fixture
async def serve():
    """Returns a function that starts a conversation in another folder."""
    async with AsyncExitStack() as stack:

        async def serve(folder, approve=None):
            client = Client(
                ferrule.load("shell"), root=folder, policy=Policy("accept_edits"), approve=approve
            )
            return await stack.enter_async_context(client)

        yield serve


@pytest.mark.parametrize(
    ("before", "command"),
    [
        ("true", "git checkout -q ci"),
        ("true", "git switch -q new"),
        ("true", "git merge -q ci"),
        ("true", "git cherry-pick ci"),
        ("true", "git reset -q --hard ci"),
        ("true", "B=ci; git checkout -q $B"),
        ("git checkout -q plain", "git rebase -q ci"),
        ("git checkout -q ci", "cd .github && git checkout -q -"),
        (f"echo mine > {CI}", "git stash -q"),
        (f"echo mine > {CI}", "git restore ."),
        (f"echo mine > {CI}; git stash -q", "git stash pop -q"),
        (f"echo mine > {CI}", "git commit -qam Mine && git checkout -q plain"),
        ("true", "git remote add other ../other && git config remote.other.url"),
        ("true", "git checkout -q remote && git config branch.remote.merge"),
        (
            "git worktree add -q side; echo side > .git/info/exclude",
            "git worktree remove side",
        ),
    ],
)
async def test_a_change_to_a_protected_file_asks_first_and_then_works(connect, sh, branches, before, command):
    sh(before)
    state = sh(STATE)
    assert (await write(await connect(allow=["bash(git *)", "bash(cd *)"]), command)).refused
    assert sh(STATE) == state
    person = ScriptedApprover("once")
    result = await write(await connect(approve=person), command)
    assert not result.is_error and "error" not in result.text, result.text
    assert "protected" in person.asked[0].description and sh("git status --short") in ("", f" M {CI}\n")
    assert (sh("git status --short") != "") == ("pop" in command)


async def test_a_clone_into_the_workspace_asks_and_keeps_its_protected_files(root, sh, branches):
    sh("mkdir ../copy")
    shell = skill(sandbox={"read": [str(root.parent / "origin")]})
    person = ScriptedApprover("no", "once")
    async with Client(
        shell, root=root.parent / "copy", policy=Policy("accept_edits"), approve=person
    ) as client:
        assert (await write(client, "git clone -q ../origin .")).refused
        assert not (await write(client, "git clone -q ../origin .")).is_error
    assert sh(f"cd ../copy; git status --short; cat {CI}") == "v1\n"


async def test_an_approved_checkout_opens_nothing_else(connect, root, branches):
    await write(await connect(approve=lambda _: True), "git checkout -q ci; touch .git/hooks/pre-push")
    assert (root / CI).read_text() == "v2\n" and not (root / ".git/hooks/pre-push").exists()


async def test_other_changes_need_no_prompt(client, sh, put, branches):
    put(".env", "hush")
    for command in (
        "git checkout -q plain && git checkout -qb next && echo c > a.txt && git restore a.txt",
        f"echo c > c && {COMMIT} && git checkout -q plain && git merge -q next",
        "echo d > c && git stash -qu",
        "git stash pop -q && git worktree add -q side",
        "git worktree remove side && git config user.name",
    ):
        result = await write(client, command)
        assert not result.is_error, result.text
    assert sh("git status --short; git log -1 --format= --name-only") == " M c\n?? .env\nc\n"


async def test_a_rebase_goes_on_after_a_conflict_with_no_editor(client, sh):
    sh(f"git checkout -qb topic; echo ours > a.txt; {COMMIT}")
    sh(f"git checkout -q main; echo theirs > a.txt; {COMMIT}; git checkout -q topic")
    assert (await write(client, "git rebase main")).is_error
    result = await write(client, "echo both > a.txt && git add a.txt && git rebase --continue")
    assert not result.is_error, result.text
    assert sh("git branch --show-current; git show HEAD:a.txt") == "topic\nboth\n"


async def test_what_no_confined_command_can_do_is_refused_whole(connect, sh, branches):
    state = sh(STATE)
    client = await connect(approve=lambda _: True, deny=["edit_file(b)"])
    for command in ("git worktree add ../fix -b fix", "git checkout plain"):
        result = await write(client, command)
        assert result.refused and "unconfined=true" in result.text and sh(STATE) == state


@pytest.mark.parametrize("ending", ["", "2>/dev/null; true"])
async def test_a_script_that_leaves_a_protected_file_behind_is_an_error(connect, sh, put, branches, ending):
    client = await connect(approve=lambda _: True)
    put("go.sh", f"rm go.sh; git checkout -q ci {ending}")
    result = await write(client, "sh go.sh")
    assert result.is_error and f"could not change the protected '{CI}'" in result.text
    assert not (await write(client, f"git restore {CI}")).is_error and not sh("git status --short")


async def test_staging_and_unstaging_a_protected_file_is_no_error(client, sh, put, branches):
    put(CI, "mine\n")
    put("stage.sh", f"git add {CI}")
    for command in ("sh stage.sh", "git reset -q", "git add -A && git commit -qm Mine", "git reset -q HEAD~"):
        result = await write(client, command)
        assert not result.is_error, result.text


async def test_git_works_in_a_linked_worktree(serve, sh, root):
    sh("git worktree add -q ../side; git worktree add -q ../third; echo hush > local.txt")
    sh("git remote add origin https://me:hush@example.com/a.git")
    client = await serve(root.parent / "side")
    assert not (
        await write(client, f"echo b > b; {COMMIT}; git switch -qc next; git worktree prune")
    ).is_error
    assert sh("git log -1 --format=%s next; ls .git/worktrees") == "Change\nside\nthird\n"
    assert "hush" not in (await client.call("bash", command=f"git remote -v; cat {root}/local.txt")).text
    before = sh("cat .git/config .git/HEAD; ls .git/hooks")
    names = ("config", "HEAD", "hooks/pre-push", "commondir", "worktrees/side/commondir")
    await write(client, "; ".join(f"echo x >> {root}/.git/{name}" for name in names))
    assert sh("cat .git/config .git/HEAD; ls .git/hooks") == before and not (root / ".git/commondir").exists()
    assert not (await client.call("bash", command="git status")).is_error


async def test_a_git_file_that_its_repository_does_not_know_opens_nothing(serve, sh, root, put):
    sh("git worktree add -q ../side")
    for target in (".git", ".git/worktrees/side"):
        client = await serve(put("../planted/.git", f"gitdir: {root}/{target}\n").parent)
        assert "plain" not in (await client.call("bash", command="git show HEAD:a.txt")).text


async def test_git_works_in_a_subfolder_and_sees_only_what_is_tracked_beside_it(serve, sh, root):
    sh(f"mkdir app; echo a > app/a; {COMMIT}; git checkout -qb other; echo x > a.txt; {COMMIT}")
    sh("git checkout -q main; echo hush > notes.txt; echo hush > .env; mkdir data; echo hush > data/a")
    client = await serve(root / "app")
    assert not (await write(client, f"echo b > b; {COMMIT}")).is_error
    assert sh("git log -1 --format= --name-status") == "A\tapp/b\n"
    assert (
        "hush" not in (await client.call("bash", command="git status; cat ../*.txt ../.env ../data/a")).text
    )
    assert (await client.call("bash", command="cat ../a.txt")).is_error
    assert (await write(client, "git checkout other")).refused
    (root / "data/project").mkdir()
    assert (await (await serve(root / "data/project")).call("bash", command="git log")).is_error
