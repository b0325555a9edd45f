"""What shells and scripts expect of every command: the words after ``--``, and exit codes."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from tpukit._model.software import VARIABLE_NAME
from tpukit._render.progress import say
from tpukit.errors import RemoteError

# A shell reports 128 plus the number of the signal that ended a program.
_SIGNALLED = 128
_CLOSED_PIPE = _SIGNALLED + 13
_AFTER_DASHES = "tpukit.after_dashes"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser drops the `--`, and with it the difference between a script and a command.
        ctx.meta[_AFTER_DASHES] = args[args.index("--") + 1 :] if "--" in args else []
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Python flushes the output once more when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(_CLOSED_PIPE) from None
        except KeyboardInterrupt as interrupt:
            say_notes(interrupt)  # They tell what may still be billing.
            raise


def say_notes(error: BaseException) -> None:
    # A note that begins with the program's name has been printed already.
    for note in getattr(error, "__notes__", ()):
        if not note.startswith("tpukit: "):
            say(note)


def fill_closed_streams() -> None:
    """Python has None for a stream that the shell closed, as ``<&-`` does."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False))


def words_after_dashes(context: typer.Context) -> list[str]:
    return list(context.meta[_AFTER_DASHES])


def remote_command(words: Sequence[str]) -> str | list[str]:
    """One word is text for bash. Several reach the program as they are."""
    if len(words) == 1:
        return words[0]
    return ["env", *words] if re.match(f"{VARIABLE_NAME}=", words[0]) else list(words)


def exit_code(code: int | None) -> int:
    """The code with which to pass on a failure on the hosts."""
    return _SIGNALLED - code if code and code < 0 else code or 1


def exit_like(error: RemoteError) -> typer.Exit:
    """Say where a command failed, but not its output, which has been shown already."""
    lines = [line for line in error.message.splitlines() if not re.match(r"\[\d+\] ", line)]
    for line in filter(None, [*lines, error.hint]):
        say(line)
    return typer.Exit(exit_code(error.exit_code))


@contextlib.contextmanager
def stopping_when_terminated(within: float | None = None) -> Iterator[None]:
    """Let SIGTERM and a closed terminal stop the work on the hosts, as Ctrl-C does.

    Args:
        within: The seconds after which the process ends, even if it has not cleaned up.
    """
    # A signal that is ignored, as under nohup, stays so. Windows has no SIGHUP.
    every = (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP"))
    numbers = [each for each in every if signal.getsignal(each) is signal.SIG_DFL]

    def leave(number: int, frame: object) -> None:
        for each in numbers:  # `timeout` and shells send theirs twice.
            signal.signal(each, lambda *_: None)
        if within is not None:
            timer = threading.Timer(within, os._exit, [_SIGNALLED + number])
            timer.daemon = True
            timer.start()
        sys.exit(_SIGNALLED + number)

    for each in numbers:
        signal.signal(each, leave)
    try:
        yield
    finally:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)
