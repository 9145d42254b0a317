"""Calling a benchmark's function in a process of its own, which may be another interpreter's."""

import importlib
import json
import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def apart(python: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    """The function's result and the process's peak GB. Arguments and result travel as JSON."""
    order = [Path(function.__code__.co_filename).stem, function.__name__, arguments, options]
    done = subprocess.run([python, __file__, json.dumps(order)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    module, name, arguments, options = json.loads(sys.argv[1])
    result = getattr(importlib.import_module(module), name)(*arguments, **options)
    print("\n" + json.dumps([result, peak_bytes() / 1e9]))
