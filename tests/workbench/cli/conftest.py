import sys

import pytest

from lanework.workbench.cli import commands as cli


@pytest.fixture
def lanework(forked, monkeypatch, capfd, tmp_path):
    def call(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["lanework", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return exited.value.code, *capfd.readouterr()

    return call
