"""Commands work in a directory whose modules have the names of FedEvent's packages."""

import subprocess
import sys
from pathlib import Path

import pytest
from deployment_harness import write_shadowing_modules


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "fedevent"], [Path(sys.executable).with_name("fedevent")]],
    ids=["module", "script"],
)
def test_user_modules_do_not_shadow_packages(tmp_path, command):
    write_shadowing_modules(tmp_path)
    arguments = ["deploy", "init", "--sites", "a"]  # start-up imports every package's commands
    result = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "federation" / "sites" / "a" / "site.key").is_file()
