"""Runs a command that is no Python, and so could not print the summary when it ends.

It passes signals on, and ends as the command did.
"""

import contextlib
import ctypes
import os
import signal
import sys
from typing import Sequence

import warpgather_summary as summary

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGCHLD")
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80


def _start(command: Sequence[str], mask: "set[int]") -> int:
    child = os.fork()
    if child == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # SIGKILL cannot be passed on.
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            os.execv(command[0], list(command))
        except OSError as error:
            print(f"warpgather: could not run {command[0]}: {error}", file=sys.stderr, flush=True)
        os._exit(126)
    return child


def main(command: Sequence[str]) -> int:
    watched = [getattr(signal, name) for name in _NAMES]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child = _start(command, set(signal.pthread_sigmask(signal.SIG_BLOCK, watched)))
    ended = status = 0
    while not ended:
        received = signal.sigwaitinfo(watched)
        # What the terminal sends reaches the command by itself.
        if received.si_signo != signal.SIGCHLD and received.si_code != _SI_KERNEL:
            os.kill(child, received.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
    summary.finish(os.environ[summary.FOLDER_VARIABLE])
    if os.WIFSIGNALED(status):
        with contextlib.suppress(OSError):
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [os.WTERMSIG(status)])
        os.kill(os.getpid(), os.WTERMSIG(status))
    return os.WEXITSTATUS(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
