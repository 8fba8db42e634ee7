"""How a command meets its terminal: output that cannot stop the work, one-line errors and exit statuses."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from vggkernels.bench.errors import StudyError
from vggkernels.bench.measuring.memory import allocating

BAD_REQUEST = 2
INTERRUPTED = 130


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Stream:
    """Passes text on until a write fails, and drops it from then on."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None stands for a descriptor that was closed from the start
        self.fault: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as fault:
            self.fault = fault
            # Python flushes the stream once more when it exits, so the descriptor itself must take writes again.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Each write has flushed."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def exit_status(command: Callable[[], int]) -> int:
    """Run a command, and turn each failure that is no bug of ours into one line and a status.

    A reader that leaves early, as `head` does, is no failure. Any other loss of output is reported after the work.
    """
    with redirect_stdout(_Stream(sys.stdout)) as output, redirect_stderr(_Stream(sys.stderr)):
        try:
            with allocating("the request"):
                status = command()
            if output.fault and not isinstance(output.fault, BrokenPipeError):
                raise StudyError(f"cannot write to standard output: {output.fault.strerror}")
        except StudyError as error:
            say("error: " + " ".join(str(error).splitlines()))
            return BAD_REQUEST
        except KeyboardInterrupt:
            say("interrupted")
            return INTERRUPTED
    return status
