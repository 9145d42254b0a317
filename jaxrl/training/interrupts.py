"""Ctrl-C and SIGTERM ask the loop to stop where it can save. A second Ctrl-C stops it at once."""

import os
import signal
import threading
from typing import Any, NoReturn

from jaxrl.cluster import Stopped


class SavedAtKeyboardInterrupt(Stopped, KeyboardInterrupt):
    """A notebook shows this name."""


class _Terminated(Stopped, SystemExit):
    pass


class StopRequest:
    def __init__(self) -> None:
        self._signal = 0
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return bool(self._signal)

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: Any) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        # Not `print`, whose lock the interrupted code may hold.
        os.write(2, b"\nStopping and saving. Press Ctrl-C again to quit without saving.\n")

    def leave(self) -> NoReturn:
        """End as the signal would have, so that a script or notebook does not go on with a half-trained run."""
        raise SavedAtKeyboardInterrupt if self._signal == signal.SIGINT else _Terminated(128 + signal.SIGTERM)
