"""The desktop skill against a real Tk window, on a virtual screen of its own."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
from contextlib import closing
from io import BytesIO
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops
from support import FERRULE, Wire, ferrule, program, until
from Xlib import X
from Xlib.display import Display

from ferrule import Policy, ToolError
from ferrule.builtin.desktop import skill
from ferrule.builtin.desktop.keys import chords
from ferrule.builtin.desktop.view import Region, View
from ferrule.testing import Client, ScriptedApprover

MAGENTA = (255, 0, 255)


@pytest.fixture(scope="module")
def screen():
    command = [
        program("Xvfb"),
        "-displayfd",
        "1",
        "-screen",
        "0",
        "2560x1440x24",
        "-nolisten",
        "tcp",
        "-noreset",
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
            with closing(Display()) as display:
                yield display
        finally:
            gc.collect()  # pynput closes its connections when collected, which needs the server.
            server.terminate()


@pytest.fixture(scope="module")
def python_with_tkinter():
    for python in (sys.executable, "/usr/bin/python3"):
        if os.path.exists(python):
            probe = subprocess.run([python, "-c", "import tkinter"], capture_output=True)
            if probe.returncode == 0:
                return python
    pytest.skip("needs a Python with tkinter, which .ci/install installs")


@pytest.fixture
def events(python_with_tkinter, screen):
    """Show the window, and return the list of the events that it receives."""
    command = [python_with_tkinter, Path(__file__).with_name("window.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as window:
        received = []
        reader = threading.Thread(
            target=lambda: [received.append(json.loads(line)) for line in window.stdout]
        )
        reader.start()
        try:
            until(lambda: received, 30)
            received.clear()
            yield received
        finally:
            window.terminate()
            reader.join()


@pytest.fixture
async def desktop(events):
    async with Client(skill(), policy=Policy(allow=["*"])) as client:
        yield client


def find(png, colour):
    """Return the middle of the pixels of a colour."""
    picture = Image.open(BytesIO(png))
    distance = ImageChops.difference(picture, Image.new("RGB", picture.size, colour)).convert("L")
    left, top, right, bottom = distance.point(lambda value: 255 * (value < 10)).getbbox()
    return {"x": (left + right) // 2, "y": (top + bottom) // 2}


async def done(desktop, tool, **arguments):
    result = await desktop.call(tool, **arguments)
    assert not result.is_error, result.text
    return result


async def click_button(desktop, events, **view):
    shot = await done(desktop, "screenshot", **view)
    await done(desktop, "click", **find(shot.content[0].data, MAGENTA), **view)
    until(lambda: ["button"] in events)


async def typed(desktop, events):
    events.clear()
    await done(desktop, "press_keys", keys="F5")
    return until(lambda: [event[1:] for event in events if event[0] == "text"])[0][0]


def held(screen):
    """Return whether any key or button is down."""
    buttons = X.Button1Mask | X.Button2Mask | X.Button3Mask
    return any(screen.query_keymap()) or bool(screen.screen().root.query_pointer().mask & buttons)


def spare_codes(screen):
    return sum(not any(symbols) for symbols in screen.get_keyboard_mapping(8, 248))


async def test_a_screenshot_is_scaled_private_and_untrusted(desktop):
    shot = await desktop.call("screenshot")
    assert Image.open(BytesIO(shot.content[0].data)).size == (1365, 768)
    assert "1365 by 768" in shot.text
    assert shot.private and shot.untrusted


@pytest.mark.parametrize(
    "text",
    [
        'Hello, "World"! <a|b> $(x) ~_^\n\tsecond line',
        "Grüße ÀÉ €5 Привет ΑΩ 😀 שלום",
        "".join(map(chr, range(0x4E00, 0x4E00 + 50))),
    ],
    ids=["ascii", "scripts", "more characters than spare keys"],
)
async def test_find_a_button_click_it_and_type(desktop, events, screen, text):
    before = spare_codes(screen)
    await click_button(desktop, events)
    await done(desktop, "type_text", text=text)
    assert await typed(desktop, events) == text
    assert spare_codes(screen) == before


async def test_a_region_is_shown_in_full_detail_and_maps_back(desktop, events):
    region = {"x": 600, "y": 150, "width": 200, "height": 100}
    assert "375 by 187" in (await desktop.call("screenshot", region=region)).text
    await click_button(desktop, events, region=region)


async def test_caps_lock_changes_nothing_and_stays_on(desktop, events, screen):
    await click_button(desktop, events)
    await done(desktop, "press_keys", keys="caps_lock")
    await done(desktop, "type_text", text="aBé")
    was_on = screen.screen().root.query_pointer().mask & X.LockMask
    await done(desktop, "press_keys", keys="caps_lock")
    assert was_on
    assert await typed(desktop, events) == "aBé"


@pytest.mark.parametrize(("layout", "letter"), [("de", "z"), ("us,ru", "н"), ("us,de", "z")])
async def test_other_keyboard_layouts(desktop, events, screen, layout, letter):
    await click_button(desktop, events)
    await done(desktop, "press_keys", keys="shift")
    subprocess.run([program("setxkbmap"), layout, "-option", "grp:alt_shift_toggle"], check=True)
    try:
        if "," in layout:
            await done(desktop, "press_keys", keys="alt+shift")
        for kind in (X.KeyPress, X.KeyRelease):
            screen.xtest_fake_input(kind, 29)  # The key labelled Y in the US shows which layout is in use.
        screen.sync()
        assert await typed(desktop, events) == letter
        await done(desktop, "type_text", text="yz@Z/öж")
        assert await typed(desktop, events) == "yz@Z/öж"
    finally:
        subprocess.run([program("setxkbmap"), "us", "-option", ""], check=True)


async def test_shortcuts(desktop, events):
    await click_button(desktop, events)
    await done(desktop, "type_text", text="abc")
    await done(desktop, "press_keys", keys="Home Delete End BackSpace shift+x")
    assert await typed(desktop, events) == "bX"
    await done(desktop, "press_keys", keys="Shift+Control+T")
    until(lambda: ["shortcut"] in events)


async def test_the_mouse(desktop, events, screen):
    await done(desktop, "move", x=0, y=767)
    pointer = screen.screen().root.query_pointer()
    assert (pointer.root_x, pointer.root_y) == (0, 1439)
    await done(desktop, "drag", x=400, y=400, to_x=800, to_y=440)
    until(lambda: ["release", 1, 1501, 825] in events)
    assert events[0] == ["press", 1, 751, 750, 0]
    assert ["dragging"] in events
    events.clear()
    await done(desktop, "scroll", x=400, y=400, direction="down", notches=2)
    await done(desktop, "click", x=400, y=400, button="right", holding=["shift"])
    await done(desktop, "click", x=400, y=400, count=2)
    until(lambda: ["double"] in events)
    assert [(event[1], event[4]) for event in events if event[0] == "press"] == [
        (5, 0),
        (5, 0),
        (3, 1),
        (1, 0),
    ]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("drag", {"x": 400, "y": 400, "to_x": 800, "to_y": 440}),
        ("press_keys", {"keys": "ctrl+shift+é " * 35}),
        ("type_text", {"text": "AЖ" * 1000}),
    ],
)
async def test_cancelling_releases_everything(desktop, screen, tool, arguments):
    before = spare_codes(screen)
    call = asyncio.create_task(desktop.call(tool, arguments))
    while not held(screen):
        assert not call.done()
        await asyncio.sleep(0)
    call.cancel()
    await done(desktop, "move", x=0, y=0)
    assert not held(screen)
    assert spare_codes(screen) == before


async def test_a_failure_releases_everything(desktop, screen, monkeypatch):
    from ferrule.builtin.desktop.x11 import KeyboardLayout

    def fail(*_):
        raise OSError(f"held: {held(screen)}")

    monkeypatch.setattr(KeyboardLayout, "pressed", fail)
    assert "held: True" in (await desktop.call("press_keys", keys="ctrl+shift+t")).text
    assert not held(screen)


@pytest.mark.parametrize("stop", ["terminate", "close stdin"])
def test_a_server_that_stops_releases_everything(events, screen, stop):
    with Wire(*FERRULE, "serve", "desktop", "--allow", "drag") as server:
        server.start("tools/call", name="drag", arguments={"x": 400, "y": 400, "to_x": 800, "to_y": 440})
        until(lambda: events, 30)
        if stop == "terminate":
            server.process.terminate()
        else:
            server.process.stdin.close()
        server.process.wait(20)
    assert not held(screen)


async def test_conversations_type_one_at_a_time(desktop, events):
    await click_button(desktop, events)
    calls = [desktop.runtime.session().call("type_text", {"text": letter * 20}) for letter in "ab"]
    await asyncio.gather(*calls)
    assert await typed(desktop, events) == "a" * 20 + "b" * 20


async def test_input_asks_and_shows_the_whole_text(events):
    person = ScriptedApprover("no", "no")
    async with Client(skill(), approve=person) as desktop:
        assert (await desktop.call("click", x=400, y=400)).refused
        assert (await desktop.call("type_text", text="x" * 1500 + "!")).refused
    assert "x" * 1500 + "!" in person.asked[1].description
    assert not events


async def test_a_rule_holds_for_every_spelling_of_a_shortcut(screen):
    async with Client(skill(), policy=Policy("bypass", deny=["press_keys(ctrl+shift+q)"])) as desktop:
        assert (await desktop.call("press_keys", keys="esc Shift + Control + Q")).refused
        assert (await desktop.call("press_keys", keys="ctrl+shift+a+q")).refused
        assert not (await desktop.call("press_keys", keys="esc")).is_error


async def test_bad_input_names_the_cause_and_does_nothing(desktop, events):
    await click_button(desktop, events)
    for tool, arguments, message in [
        ("click", {"x": 1365, "y": 5}, "outside the screenshot, which is 1365 by 768"),
        ("screenshot", {"screen": 2}, "no screen 2"),
        ("screenshot", {"region": {"x": 1300, "y": 0, "width": 100, "height": 9}}, "outside"),
        ("press_keys", {"keys": "a ctrl+entr"}, "'entr' is not a key"),
        ("type_text", {"text": "a\x1b"}, "use press_keys"),
    ]:
        assert message in (await desktop.call(tool, arguments)).text
    assert await typed(desktop, events) == ""


def test_positions_hold_from_one_command_to_the_next(events, tmp_path):
    assert ferrule("call", "desktop", "screenshot", cwd=tmp_path).returncode == 0
    at = [
        f"{axis}={value}" for axis, value in find(next(tmp_path.glob("*.png")).read_bytes(), MAGENTA).items()
    ]
    assert ferrule("call", "desktop", "click", *at).returncode == 3
    assert ferrule("call", "desktop", "click", *at, "--allow", "click").returncode == 0
    until(lambda: ["button"] in events)


@pytest.mark.parametrize(("display", "reason"), [("", "DISPLAY is not set"), ("nonsense", "nonsense")])
async def test_without_a_display_the_tools_are_disabled(monkeypatch, display, reason):
    monkeypatch.setenv("DISPLAY", display)
    desktop = skill()
    assert desktop.needs_token
    assert len(desktop.tools) == 7
    assert all(reason in tool.why_disabled for tool in desktop.tools.values())
    async with Client(desktop) as client:
        assert not client.tools().keys() & desktop.tools.keys()


def test_key_spellings():
    assert chords("Control++ win+Page_Up + ctrl") == [["ctrl", "+"], ["ctrl", "cmd", "page_up"]]
    assert chords("+") == [["+"]]
    with pytest.raises(ToolError):
        chords("ctrl+")


@given(st.integers(-4000, 4000), st.integers(1, 8000), st.integers(1, 8000), st.data())
def test_every_pixel_maps_into_its_own_view(left, width, height, data):
    view = View(left, -left, width, height)
    x, y = (data.draw(st.integers(0, side - 1)) for side in view.size)
    pixel = view.part(Region(x, y, 1, 1))
    for box in (view, pixel):
        across, down = box.point(*(side - 1 for side in box.size))
        assert left <= across < left + width and -left <= down < -left + height
    assert pixel.left <= view.point(x, y)[0] <= pixel.left + pixel.width
