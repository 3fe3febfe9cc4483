import json

import pytest
from charm_cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and gives (status, output, errors)."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main.run(line.split()), *capsys.readouterr()

    return run


@pytest.fixture
def report(command):
    def run(line):
        status, out, errors = command(f"{line} --json")
        assert status == 0, (out, errors)
        return json.loads(out)

    return run
