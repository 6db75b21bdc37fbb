"""PDF, Word, Excel and PowerPoint files through read_file."""

import re
import sys
from unittest import mock

import pytest
from files import documents

from ferrule.system.convert import process

ROWS = [["city", "units"], ["Oslo", 12], ["Lima", 7.5]]
TABLE = "| city | units |\n| --- | --- |\n| Oslo | 12 |\n| Lima | 7.5 |"


def sheet_report(rows):
    return documents.workbook(Sales=rows, Last=[["The end"]])


@pytest.mark.parametrize(
    "make", [documents.pdf_report, documents.word_report, documents.slide_report, sheet_report]
)
async def test_text_and_tables_come_in_order_and_the_file_cannot_be_replaced(client, put, make):
    file = put("report", data := make(ROWS))
    text = (await client.call("read_file", path="report")).text
    assert text.index("Sales") < text.index(TABLE) < text.index("The end") and text.count("Oslo") == 1
    assert "not changed as text" in (await client.call("write_file", path="report", content=text)).text
    assert file.read_bytes() == data


@pytest.fixture
def text_of(client, put):
    async def text_of(data):
        put("document", data)
        result = await client.call("read_file", path="document")
        assert not result.is_error, result.text
        return result.text.partition("\n")[2]

    return text_of


async def test_a_sheet_shows_its_errors_and_percentages(text_of):
    row = ["#DIV/0!", "#N/A", (0.07, "0%"), (0.256, "[Red]0.0 %"), (25, '0"%"'), (3, r"0\%"), (None, "0%")]
    text = await text_of(documents.formatted_workbook([row] * 101, corner=(2, 25)))
    assert text.count("| #DIV/0! | #N/A | 7% | 25.6% | 25 | 3 |") == 102


async def test_the_pages_of_a_long_document_hold_each_row_once(client, put):
    rows = [[f"row{number}", "x" * 50] for number in range(699)]
    put("long.xlsx", documents.workbook(Log=[["name", "text"], *rows]))
    first = (await client.call("read_file", path="long.xlsx")).text
    onward = int(re.search(r"Go on with page=(\d+)", first)[1])
    rest = (await client.call("read_file", path="long.xlsx", page=onward)).text
    assert re.findall(r"row(\d+)", first + rest) == [str(number) for number in range(699)]
    assert re.findall(r"(.*)\n\| ---", first + rest) == ["| name | text |"] * 7
    assert "last page is 7" in (await client.call("read_file", path="long.xlsx", page=8)).text


@pytest.mark.slow
async def test_a_document_is_converted_once_for_all_its_pages_and_again_once_changed(client, put):
    paragraphs = [f"part{number} " + "words " * 50 for number in range(1000)]
    put("long.docx", documents.word_text(paragraphs))
    shown = []
    with mock.patch.object(process, "convert", wraps=process.convert) as convert:
        next_pages = ["1"]
        while next_pages:
            shown.append((await client.call("read_file", path="long.docx", page=int(next_pages[0]))).text)
            next_pages = re.findall(r"Go on with page=(\d+)", shown[-1])
    assert re.findall(r"part(\d+)", "".join(shown)) == [str(number) for number in range(1000)]
    assert len(shown) > 10 and convert.call_count == 1
    put("long.docx", documents.word_text(["Replaced"]))
    assert (await client.call("read_file", path="long.docx")).text == "[Page 1 of 1]\nReplaced"


async def test_a_page_without_text_and_a_broken_file_say_so(client, put):
    put("scan.pdf", documents.pdf(""))
    assert "a picture or a scan" in (await client.call("read_file", path="scan.pdf")).text
    put("cut.docx", documents.word_report(ROWS)[:-100])
    result = await client.call("read_file", path="cut.docx")
    assert result.is_error and result.text.startswith("Cannot read cut.docx as DOCX")


async def test_without_the_extra_it_says_what_to_install(client, put, monkeypatch):
    monkeypatch.setitem(sys.modules, "pdfplumber", None)
    put("a.pdf", documents.pdf("Words"))
    result = await client.call("read_file", path="a.pdf")
    assert result.is_error and '".[documents]"' in result.text and "Words" not in result.text


async def test_a_sheet_that_would_fill_the_memory_is_an_error(client, put):
    put("sparse.xlsx", documents.workbook(Far={0: ["a"] * 90, 1_000_000: ["b"]}))
    result = await client.call("read_file", path="sparse.xlsx")
    assert result.is_error and "more than 400 MB" in result.text


def test_a_conversion_ends_at_its_deadline_or_when_cancelled_and_the_next_one_works(monkeypatch):
    endless = "builtins:exec", b"import time; time.sleep(1000)"
    with pytest.raises(process.ConversionError, match="cancelled"):
        process.convert(*endless, iter([False, True]).__next__)
    with monkeypatch.context() as patch, pytest.raises(process.ConversionError, match="than 0 seconds"):
        patch.setattr(process, "MAX_SECONDS", 0)
        process.convert(*endless, bool)
    assert process.convert("builtins:len", b"one\ntwo", bool) == 7


def test_a_worker_is_kept_and_one_that_has_ended_is_replaced():
    own_id = "builtins:eval", b"__import__('os').getpid()", bool
    first = process.convert(*own_id)
    assert process.convert(*own_id) == first
    process._idle[-1].process.kill()
    process._idle[-1].process.wait()
    assert process.convert(*own_id) != first


@pytest.mark.slow
async def test_a_script_gets_every_page_of_a_document(run_script, put):
    put("long.xlsx", documents.workbook(Log=[[f"row{number}", *range(20)] for number in range(3000)]))
    text = (await run_script("await read_file(path='long.xlsx')")).value
    assert re.findall(r"row(\d+)", text) == [str(number) for number in range(3000)] and "Go on" not in text
    assert len(text.partition("\n\n")[2].splitlines()) == 3001  # It is one table, with its separator line.
    assert (
        await run_script("await read_file(path='long.xlsx', page=9, limit=1)")
    ).value == "[Page 9 of 30]\n"
