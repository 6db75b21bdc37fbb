"""workload.py on Ferrule, with default options. No argument: stdio. A port: Streamable HTTP."""

import sys

from workload import TOOLS

import ferrule

skill = ferrule.Skill("workload")
for function in TOOLS:
    skill.tool(function)

ferrule.serve(skill, http=int(sys.argv[1]) if len(sys.argv) > 1 else None)
