"""A tool behaves the same from every source, through every output."""

import pytest
from matrix.outputs import OUTPUTS
from matrix.sources import SOURCES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("source", SOURCES)
def test_a_tool_behaves_the_same(source, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    book, name = tmp_path / "book.txt", 'Zoë "$(id)" & {{times}}'
    with source(tmp_path) as (location, prefix), OUTPUTS[output](location) as (names, call):
        listed = {tool.removeprefix(prefix) for tool in names} & {"greet", "sign", "burn", "wipe", "fail"}
        assert listed == {"greet", "sign", "burn", "fail"}

        def check(tool, arguments, is_error, *phrases):
            failed, text = call(prefix + tool, arguments)
            assert failed == is_error and all(phrase in text for phrase in phrases), text

        check("sign", {"book": str(book)}, False, "signed")
        check("greet", {"name": name, "times": "2"}, False, f"Hello, {name}! Hello, {name}!")
        check("greet", {"nmae": "x", "times": True}, True, "Did you mean 'name'", "times: expected integer")
        is_only_logged = (source.__name__, output) == ("python", "http")  # It is an unexpected exception.
        check("fail", {}, True, "The server's log has it" if is_only_logged else "the pen is dry")
        check("burn", {"book": str(book)}, True, "needs approval", "*burn")
        check("wipe", {"book": str(book)}, True, "not permitted", "*wipe")
    assert book.read_text() == "signed\n"
