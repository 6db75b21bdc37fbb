"""Read a CSV, JSON or XLSX file as a table."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from ferrule import ToolError
from ferrule.builtin.visualiser import tables
from ferrule.builtin.visualiser.tables import ReadOptions, Table, quoted
from ferrule.system.convert import documents
from ferrule.system.convert.process import ConversionError, convert
from ferrule.system.decoding import Decoded, DecodingError, decode

_NON_LATIN_WORD = re.compile(rb"[\x80-\xff]{3,20}")
_ONE_COLUMN_OF_DECIMAL_COMMAS = re.compile(r"[^,\n]+(\n++ *+-?\d++(,\d+)? *+)++\n*")
_JSON_LINES = re.compile(r"\s*\{[^\n]*\}\s*\n\s*\{")


def read_table(
    name: str, data: bytes, options: ReadOptions, is_cancelled: Callable[[], bool] = lambda: False
) -> Table:
    try:
        if documents.kind_of(data) == "xlsx":
            return _from_workbook(data, options, is_cancelled)
        decoded = decode(data, options.encoding)
        if options.encoding is None:
            _require_clear_encoding(data, decoded)
        if not name.lower().endswith((".json", ".jsonl", ".ndjson")):
            table = _from_csv(decoded.text, options)
        elif _JSON_LINES.match(decoded.text):
            records = [json.loads(line) for line in decoded.text.split("\n") if line.strip()]
            table = from_json(records, options)
        else:
            table = from_json(json.loads(decoded.text), options)
    except DecodingError as error:
        raise ToolError(f"{name} {error}. A table is a CSV, TSV, JSON or XLSX file.") from None
    except (ConversionError, json.JSONDecodeError, RecursionError) as error:
        raise ToolError(f"Cannot read {name}: {error}.") from None
    if decoded.note:
        table.notes.append(decoded.note)
    return table


def _require_clear_encoding(data: bytes, decoded: Decoded) -> None:
    """Refuse a file whose writing system is in doubt. A lone accent is not worth asking about."""
    if not decoded.rivals and decoded.encoding != "cp1252":  # cp1252 fits any bytes, so it proves nothing.
        return
    if word := _NON_LATIN_WORD.search(data):
        encodings = (decoded.encoding, *decoded.rivals)
        choices = " or ".join(f"{name} ({word[0].decode(name, 'ignore')!r})" for name in encodings)
        raise ToolError(
            f"The file is not UTF-8, and could be {choices}, or another. Say which, with encoding."
        )


def _from_csv(text: str, options: ReadOptions) -> Table:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n") + "\n"
    if declared := re.match(r'"?sep=([\t!#-~])"?(?=\n)', text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = options.separator or _find_separator(text[:200_000])
    text = _with_standard_quotes(text, separator)
    widths = _row_widths(text, separator)
    schema = tables.grid_schema(widths)
    grid = pl.read_csv(
        text.encode(), has_header=False, separator=separator, schema=schema, missing_columns="insert"
    )
    return tables.from_grid(grid, widths, options)


def _find_separator(text: str) -> str:
    """Return the separator that splits most rows alike, or NUL if the file has one column."""
    best, best_count = "\0", 0
    if _ONE_COLUMN_OF_DECIMAL_COMMAS.fullmatch(text):
        return best
    row_count = len(re.findall(r".+", text))
    # The comma loses a tie, since it may be a decimal separator.
    for separator in "\t;|,":
        widths = _row_widths(_with_standard_quotes(text, separator), separator)
        widths = widths.filter(widths > 1)
        count = max(widths.unique_counts(), default=0)
        if count > best_count and len(widths) * 3 > row_count:
            best, best_count = separator, count
    return best


def _with_standard_quotes(text: str, separator: str) -> str:
    """Rewrite what polars misreads: spaces round a quoted cell, and a bare quote, as in `5" disk`."""
    if '"' not in text:
        return text
    in_cell = f"[^{re.escape(separator)}\n]"
    quoted_cell = r' *+("(?:[^"]++|"")*+") *+'
    cell_with_bare_quote = f'(?={in_cell}*")({in_cell}+)'
    pattern = f"(?<!{in_cell})(?:{quoted_cell}|{cell_with_bare_quote})(?!{in_cell})"
    return re.sub(pattern, _quoted_cell, text)


def _quoted_cell(match: re.Match[str]) -> str:
    already_quoted, with_bare_quote = match.groups()
    if already_quoted:
        return already_quoted
    escaped = with_bare_quote.replace('"', '""')
    return f'"{escaped}"'


def _row_widths(text: str, separator: str) -> pl.Series:
    """Return the number of cells in each row. Polars has to be told the largest."""
    unquoted = pl.Series([text.removesuffix("\n")]).str.replace_all('"[^"]*"', "")
    lines: pl.Series = unquoted.str.split("\n").item()
    return lines.str.count_matches(separator, literal=True) + 1


def _from_workbook(data: bytes, options: ReadOptions, is_cancelled: Callable[[], bool]) -> Table:
    converter = "ferrule.system.convert.xlsx:sheet_rows"
    sheet, sheets, rows, merged_rows = convert(converter, data, is_cancelled, sheet=options.sheet)
    table = _from_rows(rows, options, merged_rows)
    if len(sheets) > 1 and not options.sheet:
        table.notes.append(f"Read {sheet!r}, the largest of {quoted(sheets)}. For another, pass sheet.")
    return table


def _from_rows(rows: list[list[Any]], options: ReadOptions, merged_rows: Sequence[Any] = ()) -> Table:
    widths = pl.Series([len(row) for row in rows], dtype=pl.Int64)
    schema = tables.grid_schema(widths)
    rows = [row + [None] * (len(schema) - len(row)) for row in rows]
    grid = pl.DataFrame([list(map(_text, row)) for row in rows], schema, orient="row")
    table = tables.from_grid(grid, widths, options)
    for position, column in enumerate(table.columns):
        first_rows = dict(merged_rows[position]) if merged_rows else {}
        stored_cells = [rows[first_rows.get(number, number) - 1][position] for number in table.row_numbers]
        table.repeats[column.name] = list(first_rows)
        table.columns[position] = _series(column.name, stored_cells)
    return table


def _series(name: str, cells: list[Any]) -> pl.Series:
    """Return cells as a column. Stored fractions stay numbers, since 1.125 as text has two readings."""
    cells = [None if cell == "" else cell for cell in cells]
    types = set(map(type, cells))
    if float in types and types <= {int, float, type(None)}:
        return pl.Series(name, cells, pl.Float64, strict=False)
    return pl.Series(name, list(map(_text, cells)), pl.String)


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return "" if cell is None else str(cell)


def from_json(data: Any, options: ReadOptions) -> Table:
    """Read records, rows under a header, columns by name, values by label, or one of those in a wrapper."""
    if isinstance(data, dict):
        data = _unwrapped(data)
    if not isinstance(data, list):
        raise ToolError("The JSON is a single value, not a table.")
    if all(isinstance(row, list) for row in data):
        return _from_rows(data, options)
    records = [_flattened(record) for record in data]
    keys = list(dict.fromkeys(key for record in records for key in record))
    tables.require_size(len(records), len(keys))
    names = zip(keys, tables.unique_names(keys), strict=True)
    columns = [_series(name, [record.get(key) for record in records]) for key, name in names]
    return Table(columns, pl.int_range(1, len(records) + 1, eager=True))


def _unwrapped(data: dict[str, Any]) -> list[Any]:
    """Return the rows or records of the table that a JSON object holds."""
    lists = {key: value for key, value in data.items() if isinstance(value, list) and value}
    nested = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    if nested == ["data"] and "columns" in lists and all(isinstance(row, list) for row in data["data"]):
        records = [dict(zip(map(str, data["columns"]), row, strict=False)) for row in data["data"]]
        return _indexed(records, lists["index"]) if len(lists.get("index", ())) == len(records) else records
    if len(nested) > 1:
        raise ToolError(f"The JSON holds several tables: {', '.join(nested[:10])}. Give just one.")
    if nested:
        return lists[nested[0]]
    if len({len(column) for column in lists.values()}) > 1:
        raise ToolError("The JSON's lists differ in length, so they are not the columns of one table.")
    if lists:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if all(isinstance(column, dict) for column in data.values()):
        keys = list(dict.fromkeys(key for column in data.values() for key in column))
        if all(key[:1].isdigit() for key in keys):  # pandas saves columns with numbered or dated rows.
            tables.require_size(len(keys), len(data))
            return _indexed([{name: data[name].get(key) for name in data} for key in keys], keys)
    return [{"name": key} | _flattened(value) for key, value in data.items()]


def _indexed(records: list[dict[str, Any]], index: list[Any]) -> list[dict[str, Any]]:
    """Add the labels that pandas saves apart from the columns. It writes dates as milliseconds."""
    name = "date" if all(re.fullmatch(r"\d{12,13}", str(label)) for label in index) else "index"
    return [{name: label} | record for label, record in zip(index, records, strict=True)]


def _flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Return an object's fields, with nested ones as `outer.inner`."""
    if not isinstance(value, dict):
        return {name or "value": value}
    fields: dict[str, Any] = {}
    for key, inner in value.items():
        fields |= _flattened(inner, f"{name}.{key}" if name else key)
    return fields
