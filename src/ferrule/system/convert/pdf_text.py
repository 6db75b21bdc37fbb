"""Join the characters of a PDF into lines. A PDF states only where each character is drawn."""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from pdfplumber.utils.clustering import cluster_objects
from pdfplumber.utils.text import extract_text, extract_words

Char = dict[str, Any]
"""A Char is pdfplumber's record of a character. Its `top` and `bottom` count down from the page's top."""

LINE_TOLERANCE = 3
POINTS_PER_SPACE = 5
MAX_COLUMN = 250
MAX_TILT_DEGREES = 7.5
MAX_SCRIPT_CHARACTERS = 10
"""Longer text beside a large character is a line that starts with a large initial."""


def lines(chars: list[Char]) -> Iterator[tuple[float, str]]:
    """Yield the top and the text of each line. A line that is not level has no top, and gets -inf."""
    for degrees, run in _level_runs(chars):
        # The order in which the file draws its text keeps the columns of a page apart.
        words = extract_words(run, use_text_flow=True, x_tolerance_ratio=0.15)
        margin = min((word["x0"] for word in words), default=0)
        for line in cluster_objects(words, itemgetter("top"), LINE_TOLERANCE, preserve_order=True):
            yield -math.inf if degrees else line[0]["top"], _line(line, margin)


def cell(chars: list[Char]) -> str:
    return " ".join(extract_text(run) for _, run in _level_runs(chars))


def angle(char: Char) -> int:
    """Return the direction of a character's line, in degrees anticlockwise. A scan's slight tilt is none."""
    across, up = char["matrix"][:2]
    if char["adv"] < 0:  # A font of negative size runs backwards.
        across, up = -across, -up
    degrees = math.degrees(math.atan2(up, across))
    step = 90 if abs(math.remainder(degrees, 90)) < MAX_TILT_DEGREES else 5
    return round(degrees / step) * step % 360


def _line(words: list[Char], margin: float) -> str:
    """Join words. One that follows a wide gap keeps its place, which shows its column in a table."""
    text = ""
    end = margin
    if len(words) > 2 and not any(_is_wide_gap(left["x1"], right) for left, right in pairwise(words)):
        end = words[0]["x0"]  # Indenting prose would only cost space.
    for word in words:
        if _is_wide_gap(end, word):
            text = text.ljust(min(round((word["x0"] - margin) / POINTS_PER_SPACE), MAX_COLUMN))
        text += word["text"] + " "
        end = word["x1"]
    return text.rstrip()


def _is_wide_gap(end: float, word: Char) -> bool:
    return bool(word["x0"] - end > 2 * word["height"])


def _level_runs(chars: list[Char]) -> Iterator[tuple[int, list[Char]]]:
    """Yield each run of characters that share a direction, turned so that it reads from left to right."""
    for degrees, run in groupby(chars, angle):
        yield degrees, _with_scripts_marked([_turned(char, degrees) if degrees else char for char in run])


def _turned(char: Char, degrees: int) -> Char:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = (char["x0"] + char["x1"]) / 2, (char["top"] + char["bottom"]) / 2
    x, y = x * cos - y * sin, x * sin + y * cos
    a, b, _, _, e, f = char["matrix"]
    width = abs(char["adv"]) * math.hypot(a, b)
    # The record has only the upright box round the slanted character, from which its size follows.
    size = round((char["width"] + char["height"]) / (abs(cos) + abs(sin)) - width, 3)
    top = round(y - size / 2, 3)
    box = {"x0": x - width / 2, "x1": x + width / 2, "top": top, "bottom": top + size}
    return char | box | {"size": size, "upright": True, "matrix": (1, 0, 0, 1, 0, f * cos - e * sin)}


def _with_scripts_marked(chars: list[Char]) -> list[Char]:
    """Mark superscripts as 10^6^ and subscripts as H~2~O, and put them on the line that they belong to."""
    runs = [list(run) for _, run in groupby(chars, lambda char: (round(char["size"], 1), round(char["top"])))]
    marked: list[Char] = []
    for before, run, after in zip([[], *runs], runs, [*runs[1:], []], strict=False):
        for base in before[-1:] + after[:1]:
            if mark := _script_mark(run, base):
                run = [char | {"top": base["top"], "bottom": base["bottom"]} for char in run]
                visible = [char for char in run if char["text"].strip()]
                if visible:
                    visible[0]["text"] = mark + visible[0]["text"]
                    visible[-1]["text"] += mark
                break
        marked += run
    return marked


def _script_mark(run: list[Char], base: Char) -> str:
    """Return ^ or ~ if a run is smaller than the character that it touches, and is raised or lowered."""
    first, size = run[0], base["size"]
    gap = min(abs(first["x0"] - base["x1"]), abs(base["x0"] - run[-1]["x1"]))
    if not 0.45 * size < first["size"] < 0.9 * size or gap > 0.2 * size or len(run) > MAX_SCRIPT_CHARACTERS:
        return ""
    # A file moves the baseline, or else sets a rise, which shows only in the character's box.
    rise = first["matrix"][5] - base["matrix"][5]
    if abs(rise) < 0.01 and first["fontname"] == base["fontname"]:
        rise = base["bottom"] - first["bottom"] - 0.2 * (size - first["size"])
    if 0.15 * size < rise < 0.7 * size:
        return "^"
    return "~" if 0.07 * size < -rise < 0.4 * size else ""
