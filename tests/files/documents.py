"""Small documents, made by libraries other than the ones that read them, or by hand."""

from io import BytesIO

import docx
import pptx
import xlsxwriter
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls


def pdf(*texts, drawing="", entries=""):
    """A page for each text, with more drawing operators and more entries in its dictionary."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(texts)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(texts)} /MediaBox [0 0 600 800] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for text in texts:
        stream = f"{written(text, 50, 750)} {drawing}"
        fonts = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {fonts} {entries} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    file, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(file)}\n%%EOF\n"
    return (file + table + trailer).encode()


def written(text, x, y):
    return f"BT /F 12 Tf {x} {y} Td ({text}) Tj ET"


def pdf_report(rows):
    cells = [
        f"{50 + 100 * x} {700 - 20 * y} 100 20 re S {written(cell, 55 + 100 * x, 705 - 20 * y)}"
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
    ]
    return pdf("Sales", drawing=" ".join([*cells, written("The end", 50, 100)]))


def word_report(rows):
    document = docx.Document()
    document.add_heading("Sales")
    _fill(document.add_table(len(rows), len(rows[0])), rows)
    document.add_paragraph("The end")
    return _saved(document)


def word_text(paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return _saved(document)


def word_xml(body, numbering=None):
    """A document whose body, and the content of whose numbering part, are given as XML."""
    document = docx.Document()
    document.element.body[:] = parse_xml(f"<w:body {nsdecls('w', 'm', 'w14')}>{body}</w:body>")
    if numbering:
        root = parse_xml(f"<w:numbering {nsdecls('w')}>{numbering}</w:numbering>")
        document.part.numbering_part.element[:] = root
    return _saved(document)


def slide_xml(shapes):
    """A slide whose shapes are given as XML."""
    deck = pptx.Presentation()
    compatibility = 'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    namespaces = f"{pptx.oxml.ns.nsdecls('p', 'a', 'm')} {compatibility}"
    tree = pptx.oxml.parse_xml(f"<p:spTree {namespaces}>{shapes}</p:spTree>")
    deck.slides.add_slide(deck.slide_layouts[6]).shapes.element.extend(tree)
    return _saved(deck)


def slide_report(rows):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Sales"
    _fill(slide.shapes.add_table(len(rows), len(rows[0]), 0, 0, 10**6, 10**6).table, rows)
    slide.notes_slide.notes_text_frame.text = "The end"
    return _saved(deck)


def workbook(**sheets):
    """Each sheet is a list of rows, or a dict of them by their index."""
    file = BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(index, 0, row)
    return file.getvalue()


def formatted_workbook(rows, merged=(), corner=(0, 0)):
    """A cell may be a pair of a number and its format, or an error. `merged` lists ranges such as A2:A3."""
    file = BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Data")
        for cells in merged:
            sheet.merge_range(cells, None)
        for y, row in enumerate(rows, corner[0]):
            for x, cell in enumerate(row, corner[1]):
                if isinstance(cell, tuple):
                    sheet.write(y, x, cell[0], book.add_format({"num_format": cell[1]}))
                elif str(cell).startswith("#"):
                    sheet.write_formula(y, x, "=1/0", None, cell)
                else:
                    sheet.write(y, x, cell)
    return file.getvalue()


def _fill(table, rows):
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            table.cell(y, x).text = str(cell)


def _saved(document):
    document.save(file := BytesIO())
    return file.getvalue()
