"""Run it with: ferrule call examples/wordcount.py top_words path=README.md limit=5"""

import re
from collections import Counter

import ferrule
from ferrule import Context, Skill, allow, ask

words = Skill("words", "Measure the text files in the workspace")


def inside_workspace(args: dict[str, str], ctx: Context) -> ferrule.Verdict:
    is_inside = (ctx.root / args["path"]).resolve().is_relative_to(ctx.root)
    return allow() if is_inside else ask("the file is outside the workspace")


@words.tool(read_only=True, permission=inside_workspace)
def top_words(ctx: Context, path: str, limit: int = 10) -> dict[str, int]:
    """Count the most common words of four letters or more in a text file.

    Args:
        path: The file, relative to the workspace.
        limit: How many words to return.
    """
    text = (ctx.root / path).read_text(encoding="utf-8")
    return dict(Counter(re.findall(r"\w{4,}", text.lower())).most_common(limit))


if __name__ == "__main__":
    ferrule.serve(words)
