import json

import pytest

from clika_core._cli import main


class Command:
    """Runs `clika` in this process, and checks how it ends."""

    def __init__(self, capsys):
        self._capsys = capsys
        self.stderr = ""

    def __call__(self, *arguments, status=0):
        found = main([str(argument) for argument in arguments])
        stdout, self.stderr = self._capsys.readouterr()
        assert found == status, self.stderr
        return stdout

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status), parse_constant=pytest.fail)

    def refusal(self, *arguments, status=1):
        assert self(*arguments, status=status) == ""
        (line,) = self.stderr.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The command, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
