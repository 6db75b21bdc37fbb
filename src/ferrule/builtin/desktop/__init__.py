"""See the screen, and use the mouse and keyboard."""

import os
import sys
from contextlib import closing

from ferrule import Skill, require_extra

DESCRIPTION = (
    "See the user's screen and use their mouse and keyboard. Take a screenshot first, give positions as "
    "pixels of that picture, and take another to see what an action did."
)


def skill() -> Skill:
    require_extra("desktop", "mss", "PIL", "pynput")
    from ferrule.builtin.desktop.tools import tools

    problem = _display_problem()
    items = [tool.replace(enabled=not problem, why_disabled=problem) for tool in tools()]
    return Skill("desktop", DESCRIPTION, items, needs_token=True)


def _display_problem() -> str:
    """Return why the tools cannot work here, or an empty string if they can."""
    if sys.platform in ("darwin", "win32"):
        return ""
    if not os.environ.get("DISPLAY"):
        return "there is no display: DISPLAY is not set"
    from Xlib.display import Display
    from Xlib.error import ConnectionClosedError, DisplayError

    try:
        with closing(Display()) as display:
            extensions = display.list_extensions()
    except (DisplayError, ConnectionClosedError, OSError) as error:
        return f"there is no display: {error}"
    if "XWAYLAND" in extensions:
        return "Wayland does not let one program see or control the others: use an X11 session"
    return "" if "XTEST" in extensions else "the X server lacks the XTEST extension"
