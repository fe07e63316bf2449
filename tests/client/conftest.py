import json
import subprocess
import sys

import pytest


@pytest.fixture
def scr(capsys):
    """Runs the command line in this process, and returns what it printed."""
    from scr.cli import main

    def run(*words):
        main([str(word) for word in words])
        return capsys.readouterr().out

    return run


@pytest.fixture
def replay(scr, tmp_path):
    def run(content, *flags):
        log = tmp_path / "log"
        log.write_bytes(content.encode() if isinstance(content, str) else content)
        return json.loads(scr("replay", log, "--json", *flags))

    return run


@pytest.fixture
def imports_of():
    """The heavy packages that a command has imported by its end."""

    def run(*words):
        code = (
            "import sys, scr.cli\n"
            f"try: scr.cli.main({json.dumps(list(map(str, words)))})\n"
            "finally: print(sorted({'sglang', 'torch'} & set(sys.modules)))"
        )
        return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]

    return run
