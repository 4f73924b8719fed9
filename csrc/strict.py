"""Runs an `nvcc -Xptxas=-v` command, and fails if ptxas made a kernel slow, which it only mentions in passing."""

import re
import subprocess
import sys

SLOW = re.compile(r"[1-9]\d* bytes (stack frame|spill)|Potential Performance Loss|is injected|setmaxnreg.* ignored")


def complaints(report: str) -> list[str]:
    return [line for line in report.splitlines() if SLOW.search(line)]


if __name__ == "__main__":
    result = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(result.stdout, end="")
    if found := complaints(result.stdout):
        sys.exit("ATTNMASK_STRICT: a kernel uses local memory or has its wgmma serialised:\n" + "\n".join(found))
    sys.exit(result.returncode)
