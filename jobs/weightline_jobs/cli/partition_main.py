"""The process that builds one partition. Progress goes to stderr, and a fault to stdout."""

import contextlib
import io
import json
import signal
import sys
from pathlib import Path
from typing import TextIO

from weightline.base.errors import EmptyPartition, WeightlineError
from weightline.base.interrupts import ctrl_c
from weightline.base.processes import collect_garbage_rarely
from weightline.engine.materialize import Materializer
from weightline.engine.project import Project
from weightline.store.disk import disk_fault
from weightline_jobs.backfill.partitions import Backfill, Partition
from weightline_jobs.cli.streams import guard_streams
from weightline_jobs.status_line import ERASE_LINE, is_terminal

# A pipe holds this much, and the backfill reads it only once this process has ended.
_LONGEST_FAULT = 4000


class _Labelled(io.StringIO):
    """Passes whole lines on, since several partitions share the terminal."""

    def __init__(self, label: str, stream: TextIO) -> None:
        super().__init__()
        self._label, self._stream, self._unfinished = label, stream, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        erase = ERASE_LINE * is_terminal(self._stream)  # The backfill's status line may be there.
        self._stream.write("".join(f"{erase}{self._label}  {line}\n" for line in lines))
        self._stream.flush()
        return len(text)


def build(backfill: Backfill, partition: Partition, backfill_id: str) -> None:
    resolver = backfill.resolver(partition)
    materializer, order = Materializer(resolver), backfill.order(resolver, partition)
    materializer.watch_for_cancellation(order)
    materializer.builds_after_check = True
    materializer.check(order)

    from weightline_assets.steps import Engine
    from weightline_jobs.cli.progress import Display
    from weightline_jobs.recipe_runs import BACKFILL_TAG
    from weightline_jobs.runner import run_in_dagster

    with (
        contextlib.redirect_stderr(_Labelled(partition.key, sys.stderr)),
        Display(order) as display,
    ):
        engine = Engine(materializer, display.begin, display.finish)
        run_in_dagster(engine, order, {BACKFILL_TAG: backfill_id})


def main() -> int:
    collect_garbage_rarely()
    guard_streams()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ctrl_c.install()
    backfill_id, root, recipe, key, until, cluster = json.loads(sys.argv[1])
    partition = Partition(recipe, key)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        with contextlib.redirect_stdout(sys.stderr):
            build(
                Backfill(Project(Path(root)), [partition], until, cluster), partition, backfill_id
            )
    except Exception as fault:
        home = Project(Path(root)).home
        error = fault if isinstance(fault, WeightlineError) else disk_fault(fault, [home])
        if error is None:
            raise
        print(str(error)[:_LONGEST_FAULT], end="")
        return 0 if isinstance(error, EmptyPartition) else error.exit_code
    except KeyboardInterrupt:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
