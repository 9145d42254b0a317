"""One writer for a folder: a file lock on a disk, and a lease in a bucket, which has no locks."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from jaxrl import files
from jaxrl.cluster import quit_now
from jaxrl.errors import JaxrlError

RENEWAL_SECONDS, TERM_SECONDS = 8, 30
_SETTLING_SECONDS = 1  # in which a rival that found the lease free at the same time has written too


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    path = folder / ".lock"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_lease(path) if files.is_remote(path) else filelock.FileLock(path, timeout=0))
        except TimeoutError:
            raise JaxrlError(f"out: another run is writing to {folder}.") from None
        except FileNotFoundError:
            raise JaxrlError(f"out: the bucket of {folder} does not exist.") from None
        yield


@contextlib.contextmanager
def _lease(path: epath.Path) -> Iterator[None]:
    """The holder keeps renewing `ID TIME`, and empties it at the end. That of a job that crashed runs out."""
    own, done = uuid.uuid4().hex, threading.Event()

    def held() -> bool:
        return path.read_text().startswith(own)

    def write() -> None:
        path.write_text(f"{own} {time.time()}")

    def renew() -> None:
        while not done.wait(RENEWAL_SECONDS):
            # The next try may pass, and the run's own writes will report a lasting fault.
            with contextlib.suppress(Exception):
                if not held():  # even a last save would damage the other's run
                    quit_now(f"The lease on {path.parent} ran out, and another job has taken it.")
                write()

    if found := path.exists() and path.read_text():
        end = min(float(found.split()[1]), time.time()) + TERM_SECONDS
        while time.time() < end and (now := path.read_text()):
            if now != found:
                raise TimeoutError
            time.sleep(1)
    write()
    time.sleep(_SETTLING_SECONDS)
    if not held():
        raise TimeoutError
    (thread := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(Exception):  # then it runs out
            if held():
                path.write_text("")
