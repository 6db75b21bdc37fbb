"""Split a result into the text and the files that a model's API can carry."""

from base64 import b64encode
from io import BytesIO

from msgspec import Struct

from ferrule.core.content import Audio, Embedded, Image, Link, text_of
from ferrule.core.result import Result
from ferrule.runtime.bounds import MAX_TEXT, fence
from ferrule.system.threads import in_thread

PDF = "application/pdf"


class FileLimits(Struct, frozen=True):
    """FileLimits say which files an API takes. Any other file fails the whole request."""

    types: tuple[str, ...]
    max_bytes: int
    max_side: int
    """This is the longest side of an image, in pixels."""


NO_FILES = FileLimits((), 0, 0)


class Attachment(Struct):
    mime_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


async def unpack(result: Result, limits: FileLimits) -> tuple[str, list[Attachment]]:
    """Return the text of a result, never empty, and the files that fit. The text names any others."""
    attachments, notes = [], []
    for part in result.content:
        if isinstance(part, Link):
            notes.append(f"[Link to {part.name}: {part.uri}] {part.description or ''}".rstrip())
        elif isinstance(part, Image | Audio | Embedded) and text_of(part) is None:
            file, note = await _fit(_as_attachment(part), limits)
            if file:
                attachments.append(file)
            if note:
                notes.append(note)
    text = result.text
    if notes:
        text = f"{text}\n{_joined(notes, result.untrusted)}".removeprefix("\n")
    if text.strip():
        return text, attachments
    if result.is_error:
        return "The call failed.", attachments
    if attachments:
        return "See the attached.", attachments
    return "(no output)", []


def _joined(notes: list[str], is_untrusted: bool) -> str:
    """Join notes on links and files. They quote the tool, so they are bounded and fenced as its text is."""
    text = "\n".join(notes)
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}\n[More links and files are left out.]"
    return fence(text) if is_untrusted else text


def _as_attachment(part: Image | Audio | Embedded) -> Attachment:
    if isinstance(part, Embedded):
        return Attachment(part.resource.mime_type or "application/octet-stream", part.resource.blob or b"")
    return Attachment(part.mime_type, part.data)


async def _fit(original: Attachment, limits: FileLimits) -> tuple[Attachment | None, str]:
    """Return the file to send, if any, and what the model should be told about it."""
    file: Attachment | None = original
    note = ""
    if original.mime_type in Image.COMMON_TYPES and limits.types:
        file, note = await in_thread(_fit_image, original, limits)
    if file and file.mime_type in limits.types and 0 < len(file.data) <= limits.max_bytes:
        return file, note
    size = len(original.data)
    return None, f"[Left out, since this API cannot take it: {size:,} bytes of {original.mime_type}]"


def _fit_image(file: Attachment, limits: FileLimits) -> tuple[Attachment | None, str]:
    """Name an image by its true type, and scale or convert it if the API would refuse it."""
    import PIL.Image
    import PIL.ImageOps

    try:
        image = PIL.Image.open(BytesIO(file.data), formats=["PNG", "JPEG", "WEBP", "GIF"])
        mime_type = image.get_format_mimetype() or ""
        is_small = max(image.size) <= limits.max_side and len(file.data) <= limits.max_bytes
        if is_small and mime_type in limits.types:
            return Attachment(mime_type, file.data), ""
        upright = PIL.ImageOps.exif_transpose(image).convert("RGBA")
    except PIL.UnidentifiedImageError:
        return file, ""
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return None, ""
    width, height = upright.size
    upright.thumbnail((limits.max_side, limits.max_side))
    note = ""
    if upright.size != (width, height):
        note = f"[An image of {width} x {height} pixels is scaled to {upright.width} x {upright.height}.]"
    # PNG keeps text sharp, and every API takes WebP, which makes a photograph small.
    lossless = BytesIO()
    upright.save(lossless, "PNG")
    if lossless.tell() <= limits.max_bytes:
        return Attachment("image/png", lossless.getvalue()), note
    lossy = BytesIO()
    upright.save(lossy, "WEBP")
    return Attachment("image/webp", lossy.getvalue()), note
