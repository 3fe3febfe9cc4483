"""The manual's pages, and the Python examples on them."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def pages(root=ROOT):
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def examples(page):
    """A page's examples as one script, since each may go on from the one before."""
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))


def assert_runs(text, folder):
    script = folder / "examples.py"
    script.write_text(text)
    run = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout
