import random
from base64 import b64decode
from io import BytesIO

import PIL.Image
import pytest
from providers.vendors import ANTHROPIC, CHAT, GEMINI

from ferrule import Image, Runtime, Skill, Tool


def encoded(image, format):
    file = BytesIO()
    image.save(file, format)
    return file.getvalue()


async def send(vendor, data, mime_type):
    """Return the result as the model gets it."""
    skill = Skill("camera", items=[Tool("shoot", "Shoot.", lambda *_: Image(data, mime_type))])
    async with Runtime(skill) as runtime:
        (seen,) = await vendor.turn(runtime.session(), ("shoot", {}))
    return seen


def only_image(seen):
    ((mime_type, data),) = seen.files
    image = PIL.Image.open(BytesIO(b64decode(data)))
    assert image.get_format_mimetype() == mime_type
    return image


@pytest.mark.parametrize(("vendor", "side"), [(ANTHROPIC, 2000), (GEMINI, 3072), (CHAT, 3200)], ids=repr)
async def test_a_long_image_is_scaled_and_the_model_is_told(vendor, side):
    seen = await send(vendor, encoded(PIL.Image.new("RGB", (10_000, 100)), "PNG"), "image/png")
    assert only_image(seen).width == side
    assert f"10000 x 100 pixels is scaled to {side} x" in seen.text


async def test_an_image_that_fits_keeps_its_bytes_and_gets_its_true_type():
    data = encoded(PIL.Image.new("RGB", (30, 20)), "JPEG")
    seen = await send(ANTHROPIC, data, "image/png")
    assert only_image(seen).format == "JPEG" and b64decode(seen.files[0][1]) == data


async def test_a_type_that_the_api_lacks_is_converted():
    seen = await send(GEMINI, encoded(PIL.Image.new("P", (30, 20)), "GIF"), "image/gif")
    assert only_image(seen).format == "PNG"


async def test_a_heavy_image_is_compressed():
    noise = PIL.Image.frombytes("RGB", (1200, 1200), random.Random(0).randbytes(3 * 1200 * 1200))
    seen = await send(ANTHROPIC, encoded(noise, "PNG"), "image/png")
    assert only_image(seen).size == (1200, 1200) and len(seen.files[0][1]) < 5 * 2**20


async def test_a_long_image_that_is_broken_is_left_out():
    data = encoded(PIL.Image.new("RGB", (10_000, 100)), "PNG")
    seen = await send(ANTHROPIC, data[:200], "image/png")
    assert not seen.files and "Left out" in seen.text
