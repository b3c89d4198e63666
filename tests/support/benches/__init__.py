"""What the conformance suite needs of each kind of cluster: a module here, with its name.

SETTINGS        the least that weightline.yaml must say; no cluster is behind it
MARKS           pytest marks for the tests that start jobs
REFUSED         (settings that the scheduler refuses, some of its words), or None
live(request)   settings for a cluster that runs this checkout's code; it may ask for fixtures
worker(text)    (arguments, variables) that the text of `describe` gives node 0, read as the
                cluster would read it
scripts(text)   the whole shell scripts in that text

Optional: SIGNALS_AFTER_THE_GRACE, where only the order in the store stops workers within it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_REPORTER = '#!/bin/bash\nprintf "%s\\0" "$#" "$@" >"$REPORT"; exec env -0 >>"$REPORT"\n'


def run_in_bash(script, prelude=""):
    """(arguments, variables) with which a script starts Python."""
    with tempfile.TemporaryDirectory() as folder:
        reporter, report = Path(folder, "python"), Path(folder, "report")
        reporter.write_text(_REPORTER)
        reporter.chmod(0o755)
        subprocess.run(
            ["bash"],
            input=(prelude + script.replace(sys.executable, str(reporter))).encode(),
            env={"PATH": f"{folder}:{os.defpath}", "REPORT": str(report)},
            cwd=folder,
            check=True,
        )
        count, *words = report.read_bytes().decode().split("\0")[:-1]
    return words[: int(count)], dict(word.split("=", 1) for word in words[int(count) :])
