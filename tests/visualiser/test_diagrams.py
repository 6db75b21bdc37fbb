from io import BytesIO

import pytest
from PIL import Image

from ferrule import Policy
from ferrule.builtin.visualiser import skill
from ferrule.testing import Client


@pytest.fixture
async def client(tmp_path):
    async with Client(skill(), root=tmp_path, policy=Policy(allow=["draw_diagram(docs/**)"])) as client:
        yield client


async def test_a_diagram_is_drawn_and_saved_where_a_rule_allows(client, tmp_path):
    text = "flowchart LR\nA[Grüße] --> B[Review]\nstyle B fill:#ff00ff"
    assert (await client.call("draw_diagram", mermaid=text, save_to="flow.png")).refused
    result = await client.call("draw_diagram", mermaid=text, save_to="docs/flow.png")
    assert result.text == "Drew the diagram. Saved as docs/flow.png."
    assert (tmp_path / "docs/flow.png").read_bytes() == result.content[1].data
    picture = Image.open(BytesIO(result.content[1].data)).convert("RGB")
    right_half = picture.crop((picture.width // 2, 0, *picture.size))
    assert max(right_half.getcolors(1 << 24))[1] == (255, 0, 255)


async def test_a_long_diagram_is_scaled_down(client):
    text = "sequenceDiagram\n" + "A->>B: next\n" * 40
    result = await client.call("draw_diagram", mermaid=text)
    assert 1500 < Image.open(BytesIO(result.content[1].data)).height < 1568


async def test_a_syntax_error_names_its_line(client):
    result = await client.call("draw_diagram", mermaid="flowchart LR\nA -->> [")
    assert result.is_error and "line 2" in result.text


async def test_a_diagram_cannot_load_a_file(client, tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "private.png")
    text = f'sequenceDiagram\nparticipant A\nproperties A: {{"icon": "{tmp_path}/private.png"}}\nA->>B: hi'
    result = await client.call("draw_diagram", mermaid=text)
    assert result.is_error and "cannot hold links, or load pictures" in result.text
