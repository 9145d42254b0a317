"""Reusing freed memory while a CPU trains.

XLA asks malloc for each call's gigabytes of workspace. By default glibc maps them afresh every time, and the
page faults take about a fifth of a step.
"""

import contextlib
import ctypes
import importlib.util
import platform
from collections.abc import Iterator
from typing import Any

import jax

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_KEEPING = {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1}  # only the first arena holds blocks this large
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """It helps most before JAX has started its threads, so a CPU is known by the lack of an accelerator's plug-in."""
    accelerated = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if platform.libc_ver()[0] != "glibc" or (accelerated and jax.config.values["jax_platforms"] != "cpu"):
        yield
        return
    libc = ctypes.CDLL(None)

    def after_compiling(event: str, *_: Any, **__: Any) -> None:
        """A new program may pin part of the freed workspace, and the rest would stay resident beside the next."""
        if event == "/jax/core/compile/backend_compile_duration":
            libc.malloc_trim(0)

    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    jax.monitoring.register_event_duration_secs_listener(after_compiling)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(after_compiling)
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
