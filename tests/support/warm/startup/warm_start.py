"""Lets a fork from `server.py` do the work of this process, which only waits for it."""

import os
import sys

SERVERS_VARIABLE = "WEIGHTLINE_TEST_WARM"

_SERVER_OF = {
    "weightline_jobs.cli": "command",
    "weightline_jobs.cli.partition_main": "command",
    "weightline.engine.rank_main": "rank",
    "weightline.runtime.warm.server": "rank",
    "torch.distributed.run": "rank",
}

is_fork = False


def hand_over():
    """Returns only if this process has to do its work itself."""
    folder = os.environ.get(SERVERS_VARIABLE)
    words = [word for word in sys.orig_argv[1:] if word != "-u"]
    if is_fork or not folder or len(words) < 2 or words[0] not in ("-m", "-Pm"):
        return
    # Tests of `weightline ui` look for its servers among its children.
    if (kind := _SERVER_OF.get(words[1])) and "ui" not in words:
        _run_in_a_fork(f"{folder}/{kind}", words[1])


def circumstances():
    """What a fork can't take over, and so has to have in common with this process."""
    import resource

    limits = [getattr(resource, f"RLIMIT_{name}") for name in ("AS", "DATA", "FSIZE", "NOFILE")]
    return [
        sys.prefix,
        [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("mnt", "net", "pid", "uts")],  # noqa: PTH116
        [resource.getrlimit(limit) for limit in limits],
        os.getuid(),
    ]


def _run_in_a_fork(address, module):
    import marshal
    import signal
    import socket

    files = _open_files()
    request = {
        "module": module,
        "argv": sys.argv,
        "orig_argv": sys.orig_argv,
        "path": sys.path if sys.flags.safe_path else [os.getcwd(), *sys.path],  # noqa: PTH109
        "cwd": os.getcwd(),  # noqa: PTH109
        "env": dict(os.environ),
        "files": files,
        "ignored": [int(n) for n in signal.Signals if signal.getsignal(n) == signal.SIG_IGN],
        "blocked": [int(n) for n in signal.pthread_sigmask(signal.SIG_BLOCK, [])],
        "circumstances": circumstances(),
    }
    lifeline, held = os.pipe()
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rwb") as stream:
        try:
            server.connect(address)
            socket.send_fds(server, [b"."], [lifeline, *files])
            server.sendall(marshal.dumps(request))
            server.shutdown(socket.SHUT_WR)
            pid = stream.readline()
        except OSError:
            pid = None
        if pid:
            _forward_signals(int(pid))
            _end_as(int(stream.readline() or -signal.SIGKILL))
    os.close(lifeline)
    os.close(held)


def _open_files():
    numbers = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    return sorted(n for n in numbers if os.path.lexists(f"/proc/self/fd/{n}"))


def _forward_signals(pid):
    import contextlib
    import signal

    def forward(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for name in ("HUP", "INT", "QUIT", "ABRT", "TERM", "USR1", "USR2", "CONT"):
        signal.signal(getattr(signal, f"SIG{name}"), forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # It is the fork that holds them back.


def _end_as(code):
    import signal

    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
