"""The `weightline` command. Nothing slow is imported until Ctrl-C is taken care of."""

import json
import sys

from weightline.base.errors import Cancelled, InputError, WeightlineError
from weightline.base.interrupts import ctrl_c
from weightline.base.progress import working
from weightline_jobs.cli.streams import guard_streams
from weightline_jobs.status_line import status_line


def main() -> None:
    try:
        guard_streams()
        ctrl_c.install()
        with status_line.running():
            with working("starting"):
                from weightline.base.processes import collect_garbage_rarely

                collect_garbage_rarely()
                from weightline_jobs.cli.commands import run_command

            code = run_command()
    except KeyboardInterrupt:
        code = _end_before_the_command(Cancelled("interrupted. Run it again to go on."))
    except InputError as error:
        code = _end_before_the_command(error)
    sys.exit(code)


def _end_before_the_command(error: WeightlineError) -> int:
    print(f"error: {error}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": str(error), "exit_code": error.exit_code}))
    return error.exit_code
