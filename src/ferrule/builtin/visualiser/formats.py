"""Read a CSV, JSON or XLSX file as a table."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import islice
from typing import Any

from ferrule import ToolError
from ferrule.builtin.visualiser.tables import Reading, Table, from_rows, quoted, require_size
from ferrule.system.convert import documents
from ferrule.system.convert.process import ConversionError, convert
from ferrule.system.decoding import Decoded, DecodingError, decode

_NON_LATIN_WORD = re.compile(rb"[\x80-\xff]{3,20}")
_DECIMAL_COMMAS_ALONE = re.compile(r"[^,\n]+\n(\s*-?\d++(,\d+)?)++\s*")


def read_table(name: str, data: bytes, reading: Reading, is_cancelled: Callable[[], bool] = bool) -> Table:
    try:
        if documents.kind_of(data) == "xlsx":
            return _from_workbook(data, reading, is_cancelled)
        decoded = decode(data, reading.encoding)
        if reading.encoding is None:
            _require_one_reading(data, decoded)
        if name.lower().endswith((".json", ".jsonl", ".ndjson")):
            table = from_json(_parse_json(decoded.text), reading)
        else:
            table = from_rows(_parse_csv(decoded.text, reading.separator), reading)
    except DecodingError as error:
        raise ToolError(f"{name} {error}. A table is a CSV, TSV, JSON or XLSX file.") from None
    except (ConversionError, csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise ToolError(f"Cannot read {name}: {error}.") from None
    if decoded.note:
        table.notes.append(decoded.note)
    return table


def _from_workbook(data: bytes, reading: Reading, is_cancelled: Callable[[], bool]) -> Table:
    converter = "ferrule.system.convert.formats:sheet_rows"
    sheet, sheets, rows = convert(converter, data, is_cancelled, sheet=reading.sheet)
    table = from_rows(rows, reading)
    if len(sheets) > 1 and not reading.sheet:
        table.notes.append(f"Read {sheet!r}, the largest of {quoted(sheets)}. For another, pass sheet.")
    return table


def _require_one_reading(data: bytes, decoded: Decoded) -> None:
    """Refuse a file whose writing system is in doubt. A lone accent is not worth asking about."""
    is_doubtful = decoded.rivals or decoded.encoding == "cp1252"
    if is_doubtful and (word := _NON_LATIN_WORD.search(data)):
        encodings = (decoded.encoding, *decoded.rivals)
        choices = " or ".join(f"{name} ({word[0].decode(name, 'ignore')!r})" for name in encodings)
        raise ToolError(
            f"The file is not UTF-8, and could be {choices}, or another. Say which, with encoding."
        )


def _parse_csv(text: str, separator: str | None) -> list[list[str]]:
    if declared := re.match(r'"?sep=(.)"?(?=[\r\n])', text):
        separator, text = declared[1], text[declared.end() :]
    if separator is None:
        # A comma comes last, since it may be a decimal mark between the real separators.
        separator = max("\t;|,", key=lambda candidate: _regularity(text[:200_000], candidate))
        if not _regularity(text[:200_000], separator) or _DECIMAL_COMMAS_ALONE.fullmatch(text):
            separator = "\0"  # There is one column.
    rows, width = [], 1
    # A quote that is never closed would swallow the rest of the file, and with it these blank lines.
    for row in _split(f"{text}\n\n", separator):
        rows.append(row)
        width = max(width, len(row))
        require_size(len(rows), width)
    if rows[-1]:
        raise ToolError(f"A quote is never closed, at {rows[-1][-1][:40]!r}.")
    return rows


def _split(text: str, separator: str) -> Iterator[list[str]]:
    # Unlike polars' reader, this one takes an inch mark in a label, and a space before a quote.
    return csv.reader(StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _regularity(text: str, separator: str) -> int:
    """Return how many of the first rows a separator splits alike, if many of them have it at all."""
    try:
        widths = [len(row) for row in islice(_split(text, separator), 200) if row]
    except csv.Error:
        return 0
    split = Counter(width for width in widths if width > 1)
    return max(split.values()) if split.total() * 3 > len(widths) else 0


def _parse_json(text: str) -> Any:
    is_json_lines = re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", text)
    if is_json_lines:
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text)


def from_json(data: Any, reading: Reading) -> Table:
    """Read records, rows under a header, columns by name, values by label, or one of those in a wrapper."""
    if isinstance(data, dict):
        data = _unwrapped(data)
    if not isinstance(data, list):
        raise ToolError("The JSON is a single value, not a table.")
    if all(isinstance(row, list) for row in data):
        return from_rows(data, reading)
    records = [_flattened(record) for record in data]
    names = list(dict.fromkeys(name for record in records for name in record))
    require_size(len(records), len(names))
    rows = {number: [record.get(name) for name in names] for number, record in enumerate(records, 1)}
    return Table.of(names, rows, reading)


def _unwrapped(data: dict[str, Any]) -> list[Any]:
    lists = {key: value for key, value in data.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    if tables == ["data"] and "columns" in lists and isinstance(data["data"][0], list):
        records = [dict(zip(map(str, data["columns"]), row, strict=False)) for row in data["data"]]
        return _indexed(records, lists["index"]) if len(lists.get("index", ())) == len(records) else records
    if len(tables) > 1:
        raise ToolError(f"The JSON holds several tables: {', '.join(tables[:10])}. Give just one.")
    if tables:
        return lists[tables[0]]
    if len({len(column) for column in lists.values()}) > 1:
        raise ToolError("The JSON's lists differ in length, so they are not the columns of one table.")
    if lists:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if all(isinstance(column, dict) for column in data.values()):
        keys = list(dict.fromkeys(key for column in data.values() for key in column))
        if all(key[:1].isdigit() for key in keys):  # pandas saves columns with numbered or dated rows.
            require_size(len(keys), len(data))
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
