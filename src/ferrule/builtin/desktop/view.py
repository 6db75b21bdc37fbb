"""Take screenshots, and map their pixels to places on the desktop.

A view depends only on the screen's size and the arguments, so a position means the same in every call
and every process, and nothing has to remember the last screenshot.
"""

from io import BytesIO
from typing import Annotated, Self

from msgspec import Meta, Struct

from ferrule import ToolError

# Providers shrink a larger picture before the model sees it, which would shift every position.
LONG_SIDE, SHORT_SIDE = 1366, 768

Across = Annotated[int, Meta(ge=0, description="Pixels from the left.")]
Down = Annotated[int, Meta(ge=0, description="Pixels from the top.")]


class Region(Struct, frozen=True):
    """A part of the screen, in pixels of its whole screenshot."""

    x: Across
    y: Down
    width: Annotated[int, Meta(ge=1)]
    height: Annotated[int, Meta(ge=1)]


class View(Struct, frozen=True):
    """A View is a box on the desktop, in the units that the mouse moves in."""

    left: int
    top: int
    width: int
    height: int

    @classmethod
    def of(cls, screen: int, region: Region | None) -> "View":
        views = screens()
        if screen > len(views):
            raise ToolError(f"There is no screen {screen}. The last is screen {len(views)}.")
        return views[screen - 1].part(region) if region else views[screen - 1]

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height of the view's picture."""
        short, long = sorted((self.width, self.height))
        scale = min(1, LONG_SIDE / long, SHORT_SIDE / short)
        return max(1, round(self.width * scale)), max(1, round(self.height * scale))

    def part(self, region: Region) -> Self:
        right, bottom = region.x + region.width, region.y + region.height
        self._require_inside(right - 1, bottom - 1)
        left, top = self._scaled(region.x, region.y)
        right, bottom = self._scaled(right, bottom)
        return type(self)(left, top, right - left, bottom - top)

    def point(self, x: int, y: int) -> tuple[int, int]:
        """Return the place on the desktop under the middle of one of the picture's pixels."""
        self._require_inside(x, y)
        return self._scaled(x + 0.5, y + 0.5)

    def capture(self) -> bytes:
        from mss import MSS
        from PIL import Image

        with MSS() as desktop:
            shot = desktop.grab((self.left, self.top, self.left + self.width, self.top + self.height))
        picture = Image.frombytes("RGB", shot.size, shot.bgra, "raw", "BGRX")
        png = BytesIO()
        picture.resize(self.size, Image.Resampling.LANCZOS).save(png, "PNG", compress_level=3)
        return png.getvalue()

    def _scaled(self, x: float, y: float) -> tuple[int, int]:
        width, height = self.size
        return self.left + int(x * self.width / width), self.top + int(y * self.height / height)

    def _require_inside(self, x: int, y: int) -> None:
        width, height = self.size
        if x >= width or y >= height:
            raise ToolError(f"({x}, {y}) is outside the screenshot, which is {width} by {height} pixels.")


def screens() -> list[View]:
    from mss import MSS

    with MSS() as desktop:
        # The first entry is the box around all the others.
        monitors = desktop.monitors[1:] or desktop.monitors
    return [View(box["left"], box["top"], box["width"], box["height"]) for box in monitors]
