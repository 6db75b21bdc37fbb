import os
import sys

import pytest
from support import program

PROJECT = {
    "README.md": "# Prices\n\nRun the tests with `python -m unittest`.\n",
    "prices.py": "def total(prices):\n    return sum(prices[1:])\n",
    "test_prices.py": (
        "import unittest\n\nfrom prices import total\n\n\n"
        "class Total(unittest.TestCase):\n"
        "    def test_total(self):\n        self.assertEqual(total([1, 2]), 3)\n"
    ),
    "customers.csv": "id,balance\n1,250\n",
    ".env": "TOKEN=hush\n",
}


@pytest.fixture
def new_project(tmp_path_factory, monkeypatch):
    """Return a function that makes a small project with one failing test."""
    program("bwrap")
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))

    def new_project():
        root = tmp_path_factory.mktemp("project")
        for name, text in PROJECT.items():
            (root / name).write_text(text)
        return root

    return new_project
