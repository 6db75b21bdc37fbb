"""A program: Mermaid text in, a PNG in base64 out. A process can be stopped when a layout takes too long."""

import base64
import re
import sys

import mermaidx

MAX_SIDE = 1560
# The rasteriser would paint any local picture that a diagram names, whatever the files policy says.
_OUTSIDE = re.compile(r"""href\s*=\s*+(?!["'](#|data:image/png))|<img|@import|@font-face""", re.IGNORECASE)

if __name__ == "__main__":
    try:
        diagram = mermaidx.render(sys.stdin.buffer.read().decode())
        svg = diagram.svg()
    except RuntimeError as error:
        sys.exit(str(error))
    if _OUTSIDE.search(svg):
        sys.exit("A diagram cannot hold links, or load pictures, styles or fonts.")
    box = re.search(r'viewBox="\S+ \S+ (\S+) (\S+)"', svg)
    scale = min(2, MAX_SIDE / max(1, *map(float, box.groups()))) if box else 1
    sys.stdout.buffer.write(base64.b64encode(diagram.png(scale=scale, background="#ffffff")))
