from contextlib import AsyncExitStack

import pytest

import ferrule
from ferrule import Policy, Skill
from ferrule.testing import Client


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return (tmp_path / "root").resolve()


@pytest.fixture
def put(root):
    def put(name, content="text\n"):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return put


@pytest.fixture
async def connect(root):
    """Starts a conversation with files, shell, and `news`, whose result is untrusted."""
    async with AsyncExitStack() as stack:

        async def connect(mode="accept_edits", approve=None, **rules):
            outside = Skill("outside")
            outside.tool(lambda: "a headline", name="news", read_only=True, untrusted=True)
            skills = [*ferrule.load("files", "shell"), outside]
            client = Client(skills, root=root, approve=approve, policy=Policy(mode, **rules))
            return await stack.enter_async_context(client)

        yield connect


@pytest.fixture
async def client(connect):
    return await connect()


@pytest.fixture
async def script_session(root):
    """A conversation in code mode."""
    pytest.importorskip("pydantic_monty")
    async with ferrule.Runtime(
        ferrule.load("files"), root=root, policy=Policy("bypass"), code=True
    ) as runtime:
        yield runtime.session()


@pytest.fixture
def run_script(script_session):
    return lambda code: script_session.call("run_code", {"code": code})
