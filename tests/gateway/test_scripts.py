"""The values that a script gets from the tools of another Ferrule."""

import pytest
from support import FERRULE

from ferrule import Runtime, mcp_server

pytestmark = pytest.mark.slow
LOOKUP = """
import ferrule

skill = ferrule.Skill("lookup")


@skill.tool(read_only=True, untrusted=True)
def find(name: str) -> str | None:
    return {"ann": "found"}.get(name)
"""


async def test_an_untrusted_none_is_none_and_still_taints(tmp_path):
    source = tmp_path / "lookup.py"
    source.write_text(LOOKUP)
    async with Runtime(mcp_server("up", command=[*FERRULE, "serve", str(source)]), code=True) as runtime:
        session = runtime.session()
        missing = await session.call("run_code", {"code": "f'got {await up__find(name=\"bo\")}'"})
        assert "got None" in missing.text
        assert "untrusted" in {label.kind for label in await session.taint()}
        found = await session.call("run_code", {"code": "(await up__find(name='ann')).upper()"})
        assert "FOUND" in found.text
