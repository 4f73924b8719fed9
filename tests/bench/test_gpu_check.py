"""scripts/gpu-check.sh, with a Python that only notes what it is asked to run."""

import re
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check.sh"


def run(folder, *arguments, doing=""):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\necho "$@" >>{folder}/asked\n{doing}\n')
    python.chmod(0o755)
    status = subprocess.run([SCRIPT, "--python", python, "--out", folder / "out", *arguments], capture_output=True)
    return status.returncode, (folder / "asked").read_text().splitlines()


def test_the_most_telling_work_comes_first_and_each_benchmark_knows_its_time(tmp_path):
    status, asked = run(tmp_path, "--skip", "pl*")
    wanted = "build_ext", "attnmask doctor", "--skip fa4,plain,flex*,pl*", "--only fa4,flex ", "pytest"
    assert status == 0 and all(words in command for words, command in zip(wanted, asked, strict=True))
    assert all(100 < int(re.search(r"--seconds (\d+)", command)[1]) < 470 * 0.75 for command in asked[2:4])


def test_a_part_that_fails_does_not_stop_the_next(tmp_path):
    status, asked = run(tmp_path, "doctor", "tests", doing='[ "$3" != doctor ]')
    assert status == 1 and len(asked) == 2
    assert re.fullmatch(r"doctor .*FAILED.*\ntests .*ok\n", (tmp_path / "out/summary.txt").read_text())
