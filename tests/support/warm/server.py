"""`server.py KIND SOCKET`: imports once, and then forks for each process that asks."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import warm_start

from weightline.runtime.warm.forks import ROOM_VARIABLE

# Compiled code reads these, or a library searches for them, which `_import_for` can't see.
_READ_UNSEEN = (
    *("LANG", "LC_", "LD_", "MALLOC_", "PYTHON", "TZ"),
    *("FSSPEC_", "GOMP_", "MKL_", "OMP_", "OPENBLAS_"),
)
# Tests change these all the time, and they don't shape what is imported.
_HARMLESS = {
    *("_", "OLDPWD", "PATH", "PWD", "SHLVL"),
    *("PYTEST_CURRENT_TEST", "PYTHONPATH", "PYTHONUNBUFFERED", "TORCHINDUCTOR_CACHE_DIR"),
    "HF_XET_HIGH_PERFORMANCE",
}


def _import_for_commands():
    import dagster
    import warm_migrations

    from weightline.tracking.connection import connect

    warm_migrations.read_once()
    for module in ("cli.commands", "cli.progress", "runner", "recipe_runs"):
        importlib.import_module(f"weightline_jobs.{module}")
    with tempfile.TemporaryDirectory() as folder:
        connect(f"sqlite:///{folder}/mlflow.db", Path(folder)).search_experiments()
        dagster.DagsterInstance.local_temp(folder).dispose()


def _import_for_ranks():
    import deepspeed  # noqa: F401
    import torch.distributed.run  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401
    from trl import SFTTrainer  # noqa: F401

    del sys.modules["torch.distributed.run"]  # It will run as `__main__`.

    for module in ("runtime.worker.agent", "engine.execute", "ml.train.loop"):
        importlib.import_module(f"weightline.{module}")


def _import_for(kind):
    """Returns the names of the variables that the imports have looked at."""
    names, look_up = set(), type(os.environ).__getitem__

    def spy(environ, name):
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # Not a copy of them all.
            names.add(os.fsdecode(name))
        return look_up(environ, name)

    gc.disable()
    with mock.patch.object(type(os.environ), "__getitem__", spy):
        {"command": _import_for_commands, "rank": _import_for_ranks}[kind]()
    gc.freeze()  # Or each fork's collector would copy all of its memory.
    gc.enable()
    return names


def _serve(kind, listener):
    """Returns only in a fork, with its request."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)
    env = dict(os.environ)
    read = _import_for(kind)
    waiting = {}
    while sys.stdin not in (ready := select.select([listener, sys.stdin, *waiting], [], [])[0]):
        for process in waiting.keys() & ready:
            _report_end(*waiting.pop(process))
            os.close(process)
        if listener not in ready:
            continue
        connection, _ = listener.accept()
        request, files = _receive(connection)
        if not (request and _would_import_alike(request, env, read)):
            connection.close()
        elif pid := os.fork():
            waiting[os.pidfd_open(pid)] = pid, connection
        else:
            for process, (_, other) in waiting.items():
                os.close(process)
                other.close()
            listener.close()
            _take_over(request, files, connection)
            return request
        for file in files:
            os.close(file)
    os._exit(0)


def _receive(connection):
    _, files, _, _ = socket.recv_fds(connection, 1, 250)
    try:
        with connection.makefile("rb") as stream:
            return marshal.loads(stream.read()), files
    except (EOFError, OSError):  # It was killed meanwhile.
        return None, files


def _would_import_alike(request, env, read):
    """A variable may have the value that it had here before the imports, or after them."""
    theirs = request["env"]
    names = read | {name for name in env | theirs if name.startswith(_READ_UNSEEN)}
    added = set(request["path"]) - set(sys.path)
    shadowing = {module.name for module in pkgutil.iter_modules(added)} - {"sitecustomize"}
    return (
        request["circumstances"] == warm_start.circumstances()
        and all(theirs.get(n) in (env.get(n), os.environ.get(n)) for n in names - _HARMLESS)
        and shadowing.isdisjoint(sys.modules)
    )


def _report_end(pid, connection):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with connection, contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % code)


def _take_over(request, files, connection):
    os.setpgid(0, 0)
    # The connection and the files step aside first, since each may have a number that is wanted.
    floor = max(request["files"], default=2) + 1
    received = [connection.detach(), *files]
    answer, lifeline, *copies = [fcntl.fcntl(n, fcntl.F_DUPFD_CLOEXEC, floor) for n in received]
    for number in (0, 1, 2, *received):
        os.close(number)
    for copy, number in zip(copies, request["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    _die_with(lifeline)

    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGINT not in request["ignored"]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv, sys.orig_argv, sys.path[:] = request["argv"], request["orig_argv"], request["path"]
    tempfile.tempdir = None
    # Otherwise code that forgot to seed them would give the same numbers in every fork.
    for module in ("numpy.random", "torch"):
        if module in sys.modules:
            sys.modules[module].seed()
    os.write(answer, b"%d\n" % os.getpid())
    os.close(answer)


def _die_with(lifeline):
    """No process can pass SIGKILL on. The kernel does, when the pipe's other end closes."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)


def main():
    del os.environ[ROOM_VARIABLE]
    codes = []

    @atexit.register  # The first to be registered runs last.
    def leave_without_freeing_memory():
        if codes and isinstance(codes[0], int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])

    request = _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    warm_start.is_fork = True
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")  # A test may have put its own in front.
    try:
        runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        codes.append(ended.code or 0)
        raise


if __name__ == "__main__":
    main()
