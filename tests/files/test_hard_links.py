"""Every name of a hidden file is hidden."""

import pytest
from support import program

from ferrule.workspace import scan


@pytest.fixture
def link(root):
    def link(name, original):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).hardlink_to(original)

    return link


@pytest.mark.parametrize("hidden", [".env", ".ssh/deep/known", "plans/a/b.md", "node_modules/a/b.key"])
@pytest.mark.parametrize("name", ["notes.txt", "node_modules/b/lib/c.js", ".vscode/a", "ferrule.toml"])
@pytest.mark.parametrize("rules", [[], ["read_file(plans)"]])
async def test_no_tool_shows_another_name_of_a_hidden_file(connect, put, link, hidden, name, rules):
    program("bwrap")
    link(name, put(hidden, "hush"))
    client = await connect(deny=rules)
    results = await client.session.run(
        [
            ("read_file", {"path": name}),
            ("edit_file", {"path": name, "old_string": "hus!", "new_string": "x"}),
            ("grep", {"pattern": "h", "path": name}),
            ("grep", {"pattern": "h", "include_ignored": True}),
            ("bash", {"command": f"cat {name}"}),
            ("bash", {"command": f"mv {name} moved; cat moved {name}", "write": True}),
        ]
    )
    if hidden.startswith("plans") and not rules:
        assert "hush" in results[0].text
    else:
        assert not any("hush" in result.text for result in results)
        assert f"{name} is a hard link to {hidden}" in results[0].text


async def test_a_link_follows_the_rules_for_its_hidden_name(connect, put, link):
    link("a.txt", put(".env", "hush"))
    link("b.txt", put("plans/b.md", "hush"))
    client = await connect(approve=lambda _: True, allow=["read_file(.env)"], ask=["read_file(plans)"])
    assert (await client.call("grep", pattern="hush", files_only=True)).text == ".env\na.txt"
    assert (await client.session.explain("read_file", {"path": "b.txt"})).effect == "ask"
    assert "hush" in (await client.call("read_file", path="b.txt")).text


async def test_links_are_found_as_they_come_and_go(client, root, put, link, monkeypatch):
    monkeypatch.setattr(scan, "SETTLED_NS", 0)
    link("docs/b.txt", original := put("a.txt", "hush"))
    assert not (await client.call("read_file", path="docs/b.txt")).refused
    link(".aws/keys", original)
    assert (await client.call("read_file", path="docs/b.txt")).refused
    (root / ".aws/keys").unlink()
    assert not (await client.call("read_file", path="docs/b.txt")).refused


async def test_packages_linked_from_a_store_stay_readable(client, put, link):
    for name in ("index.js", "test.key"):
        link(f"node_modules/a/{name}", put(f"../store/{name}"))
    link("node_modules/a/empty.js", put("node_modules/a/.env", ""))
    for name in ("index.js", "empty.js"):
        assert not (await client.call("read_file", path=f"node_modules/a/{name}")).refused
