"""PDF, Word, Excel and PowerPoint files through read_file."""

import re
import sys
from unittest import mock

import pytest
from files import documents
from files.documents import written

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


def cells(*rows):
    return " ".join(
        written(cell, 55 + 100 * x, 686 - 20 * y) for y, row in enumerate(rows) for x, cell in enumerate(row)
    )


def rules(xs, ys):
    return " ".join([f"{x} 700 m {x} 640 l S" for x in xs] + [f"50 {y} m 350 {y} l S" for y in ys])


LEDGER = cells(["Item", "Debit", "Credit"], ["Rent", "500", ""], ["Salary", "", "900"])
LEDGER_TABLE = "| Item | Debit | Credit |\n| --- | --- | --- |\n| Rent | 500 |  |\n| Salary |  | 900 |"


@pytest.mark.parametrize("xs", [(150, 250), (50, 150, 250), (50, 150, 250, 350)])
@pytest.mark.parametrize("ys", [(680, 660), (700, 680, 660, 640)])
async def test_a_pdf_table_needs_no_outer_sides(text_of, xs, ys):
    assert await text_of(documents.pdf("", drawing=f"{rules(xs, ys)} {LEDGER}")) == LEDGER_TABLE


async def test_a_pdf_table_without_lines_between_columns_keeps_them_aligned(text_of):
    drawing = rules([], [700, 680, 660, 640]) + " " + cells(["", "In", "Out"], ["a", "5"], ["b", "", "9"])
    header, first, second = (await text_of(documents.pdf("", drawing=drawing))).splitlines()
    assert (first.index("5"), second.index("9")) == (header.index("In"), header.index("Out"))


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", ["1 0 0 1 0 0", "0 1 -1 0 800 0"])
async def test_a_turned_pdf_page_reads_as_an_upright_one(text_of, rotation, matrix):
    drawing = f"{matrix} cm {written('Costs were 987', 50, 720)} {rules([150, 250], [680, 660])} {LEDGER}"
    text = await text_of(documents.pdf("", drawing=drawing, entries=f"/Rotate {rotation}"))
    assert text == f"Costs were 987\n\n{LEDGER_TABLE}"


@pytest.mark.parametrize("matrix", ["0 1 -1 0", "0 -1 1 0", "-1 0 0 -1", ".7 .7 -.7 .7"])
async def test_slanted_text_on_a_pdf_page_stays_whole(text_of, matrix):
    drawing = f"BT /F 12 Tf {matrix} 300 300 Tm (Draft 12) Tj 0 -14 Td (of May) Tj ET"
    text = await text_of(documents.pdf("The level text is the longer", drawing=drawing))
    assert text == "The level text is the longer\nDraft 12\nof May"


@pytest.mark.parametrize(
    ("operators", "expected"),
    [
        ("(10) Tj /F 7 Tf 3.5 Ts (6) Tj /F 10 Tf 0 Ts ( cells) Tj", "10^6^ cells"),
        ("(10) Tj /F 7 Tf 11.2 5 Td (-12) Tj", "10^-12^"),
        ("/F 7 Tf 3.5 Ts (1) Tj /F 10 Tf 0 Ts (20 people) Tj", "^1^20 people"),
        ("(H) Tj /F 7 Tf -2 Ts (2) Tj /F 10 Tf 0 Ts (O) Tj", "H~2~O"),
        ("(S) Tj /F 7 Tf (MALL) Tj", "SMALL"),
        ("/F 20 Tf (T) Tj /F 10 Tf 12.3 9 Td (he quick brown fox) Tj", "The quick brown fox"),
        ("1 .04 -.04 1 50 700 Tm (Total) Tj 1 .048 -.048 1 76 700 Tm (due) Tj", "Total due"),
    ],
)
async def test_raised_and_lowered_text_in_a_pdf_is_marked(text_of, operators, expected):
    assert await text_of(documents.pdf("", drawing=f"BT /F 10 Tf 50 700 Td {operators} ET")) == expected


@pytest.mark.parametrize("rotation", [0, 90])
async def test_what_was_entered_in_a_pdf_form_is_shown_in_its_place(text_of, rotation):
    fields = {
        "70 745 130 762": "/Parent << /FT /Tx /T (sum) /V (4200) >>",
        "38 718 48 730": "/FT /Btn /V /Yes /AS /Yes",
        "88 718 98 730": "/FT /Btn /V /Yes /AS /Off",
        "252 662 348 678": "/FT /Ch /T (to) /V (n) /Opt [[(n) <FEFF00C5>]]",
        "50 300 90 320": "/FT /Tx /T (alone) /V (7)",
        "50 200 90 220": "/FT /Tx /T (empty)",
        "50 100 90 120": "/FT /Tx /T (hidden) /V (8) /F 2",
    }
    widgets = " ".join(f"<< /Subtype /Widget /Rect [{box}] {field} >>" for box, field in fields.items())
    drawing = f"{written('Yes', 50, 720)} {written('No', 100, 720)} {rules([150, 250], [680, 660])} {LEDGER}"
    text = await text_of(
        documents.pdf("Amount:", drawing=drawing, entries=f"/Rotate {rotation} /Annots [{widgets}]")
    )
    table = LEDGER_TABLE.replace("500 |  |", "500 | [to: Å] |")
    assert text.split() == f"Amount: [sum: 4200] ☒ Yes ☐ No {table} [alone: 7]".split()


def run(text, prefix="w"):
    return f"<{prefix}:r><{prefix}:t>{text}</{prefix}:t></{prefix}:r>"


def math(name, **parts):
    return f"<m:{name}>{''.join(f'<m:{part}>{xml}</m:{part}>' for part, xml in parts.items())}</m:{name}>"


SQUARE = math("sSup", e=run("b", "m"), sup=run("2", "m"))
ROOT = math("rad", deg="", e=SQUARE + run("-4ac", "m"))
EQUATION = f"<m:oMath>{run('x=', 'm')}{math('f', num=run('-b+', 'm') + ROOT, den=run('2a', 'm'))}</m:oMath>"
EQUATION_TEXT = "x=((-b+√(b^2 -4ac))/(2a))"


async def test_word_shows_checkboxes_fields_and_equations(text_of):
    box = '<w:sdt><w:sdtPr><w14:checkbox><w14:checked w14:val="{}"/></w14:checkbox></w:sdtPr></w:sdt>'
    entries = '<w:result w:val="1"/><w:listEntry w:val="Oslo"/><w:listEntry w:val="Lima"/>'
    paragraphs = {
        "☒Yes☐No": box.format(1) + run("Yes") + box.format(0) + run("No"),
        "Table4": f'{run("Table")}<w:fldSimple w:instr="SEQ">{run(4)}</w:fldSimple>',
        "Lima": f"<w:r><w:fldChar><w:ffData><w:ddList>{entries}</w:ddList></w:ffData></w:fldChar></w:r>",
        EQUATION_TEXT: EQUATION,
    }
    text = await text_of(documents.word_xml("".join(f"<w:p>{xml}</w:p>" for xml in paragraphs.values())))
    assert text.split("\n\n") == list(paragraphs)


async def test_a_word_row_that_skips_a_column_keeps_the_others(text_of):
    a, b, figure = (f"<w:tc><w:p>{run(text)}</w:p></w:tc>" for text in "ab5")
    rows = f'<w:tr>{a}{b}</w:tr><w:tr><w:trPr><w:gridBefore w:val="1"/></w:trPr>{figure}</w:tr>'
    assert (await text_of(documents.word_xml(f"<w:tbl>{rows}</w:tbl>"))).endswith("|  | 5 |")


async def test_word_paragraphs_have_the_numbers_that_word_shows(text_of):
    levels = "".join(
        f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{style}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for depth, (style, text) in enumerate(
            [("decimal", "%1."), ("lowerLetter", "%1(%2)"), ("upperRoman", "%3")]
        )
    )
    numbering = f"""<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>
        <w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>
        <w:num w:numId="2"><w:abstractNumId w:val="0"/>
        <w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num>"""
    items = [(1, 0), (1, 1), (1, 1), (0, 0), (1, 0), (1, 1), (1, 2), (1, 2), (2, 0), (2, 0)]
    body = "".join(
        f'<w:p><w:pPr><w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr></w:pPr>'
        f"{run('x')}</w:p>"
        for list_id, depth in items
    )
    text = await text_of(documents.word_xml(body, numbering))
    assert " ".join(text.split()) == "1. x 1(a) x 1(b) x x 2. x 2(a) x I x II x 7. x 8. x"


async def test_a_word_list_that_a_style_numbers_goes_on_after_a_paragraph(text_of):
    item = f'<w:p><w:pPr><w:pStyle w:val="ListNumber"/></w:pPr>{run("x")}</w:p>'
    text = await text_of(documents.word_xml(f"{item}{item}<w:p>{run('Pause')}</w:p>{item}"))
    assert text == "1. x\n2. x\n\nPause\n\n3. x"


async def test_a_slide_shows_superscripts_equations_and_one_of_its_alternatives(text_of):
    shape = "<p:sp><p:txBody><a:p>{}</a:p></p:txBody></p:sp>".format
    power = shape(run(10, "a") + '<a:r><a:rPr baseline="30000"/><a:t>6</a:t></a:r>')
    choices = f"<mc:Choice>{shape(EQUATION)}</mc:Choice><mc:Fallback>{shape(run('x', 'a'))}</mc:Fallback>"
    diagram = '<a:graphicData uri="http://schemas.openxmlformats.org/drawingml/2006/diagram"/>'
    shapes = f"{power}<mc:AlternateContent>{choices}</mc:AlternateContent>"
    shapes += f"<p:graphicFrame>{diagram}</p:graphicFrame>"
    assert (
        await text_of(documents.slide_xml(shapes)) == f"10^6^\n\n{EQUATION_TEXT}\n\n[A diagram is not shown.]"
    )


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
