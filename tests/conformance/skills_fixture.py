"""The part of the conformance server that the skills scenarios explore."""

from pathlib import Path

import ferrule

skill = ferrule.skill_folders(Path(__file__).with_name("skills"))
