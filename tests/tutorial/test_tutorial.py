"""Each lesson is followed as a user would: its files are saved, and its commands run in order."""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ferrule, is_listening, program, until

from ferrule import skill_folders
from ferrule.builtin import tutorial
from ferrule.sources.skills.library import strict_findings
from ferrule.testing import Client

BLOCK = re.compile(r"(?:^Save as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.M | re.S)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("name", tutorial.LESSONS)
async def test_a_lesson_works_as_written(name, tmp_path, monkeypatch):
    program("git")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    port = free_port()
    async with Client(tutorial.skill()) as client:
        lesson = (await client.call("load_tutorial", name=name)).text.replace("8765", str(port))
    blocks = BLOCK.findall(lesson)
    assert len(blocks) * 2 == lesson.count("```") > 0
    with ExitStack() as background:
        for file, language, text in blocks:
            if language != "console":
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_text(text)
                continue
            for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
                line, *expected = step.splitlines()
                if line.endswith("&"):
                    server = background.enter_context(subprocess.Popen(shlex.split(line[:-1])))
                    background.callback(server.terminate)
                    until(lambda: is_listening(port))
                    continue
                done = subprocess.run(shlex.split(line), input="", capture_output=True, text=True)
                output = done.stdout + done.stderr
                assert [text for text in expected if text not in output] == [], f"{line}\n{output}"
                assert "Traceback" not in output
                assert expected or done.returncode == 0, output


async def test_every_lesson_is_listed_and_is_a_prompt():
    folder = Path(tutorial.__file__).with_name("lessons")
    assert sorted(lesson.name for lesson in folder.iterdir()) == sorted(tutorial.LESSONS)
    assert strict_findings(skill_folders(folder)) == []
    async with Client(tutorial.skill()) as client:
        [tool] = client.tools().values()
        for name in tutorial.LESSONS:
            assert f"\n- {name}: " in tool["description"]
            [message] = await client.prompt(name)
            assert message.content.text == (await client.call("load_tutorial", name=name)).text


def test_from_the_command_line():
    assert "# Your first tool" in ferrule("call", "tutorial", "load_tutorial", "name=first-tool").stdout
    assert "Did you mean 'gateway'?" in ferrule("call", "tutorial", "load_tutorial", "name=gatway").stderr
