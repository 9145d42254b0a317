"""Testing a model's code. The tests and their expected answers are never in its sandbox."""

import json
import os
import re
import subprocess
from typing import Any

from jaxrl.sandbox import TURNS, Sandbox

# The solution's side: it answers calls, one line each. What it prints goes nowhere.
_SERVE = """
import ast, os, sys
calls, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
for stream in (0, 1):
    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
class Infinite(float):
    def __repr__(self):
        return "1e999" if self > 0 else "-1e999"
def plain(x):
    if isinstance(x, float) and abs(x) == float("inf"):
        return Infinite(x)
    if isinstance(x, dict):
        return {plain(k): plain(v) for k, v in x.items()}
    for kind in (list, tuple, set):
        if isinstance(x, kind):
            return kind(map(plain, x))
    return x
names = {"__name__": "solution"}
exec(compile(CODE, "solution.py", "exec"), names)
for line in calls:
    name, arguments, keywords = ast.literal_eval(line)
    try:
        reply = None, plain(names[name](*arguments, **keywords))
    except Exception as error:
        reply = type(error).__name__, None
    print(repr(reply), file=replies, flush=True)
"""
# The tests' side: a name that they do not define calls the solution, and only literals come back.
# Tests that never call it fail.
_ASK = """
import ast, builtins, importlib, os, sys, types
calls, replies, asked = os.fdopen(os.dup(1), "w"), sys.stdin, []
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
class Theirs:
    def __init__(self, name):
        self.__name__ = name
    def __getattr__(self, attribute):  # tests often rely on the solution's imports
        return getattr(importlib.import_module(self.__name__), attribute)
    def __call__(self, *arguments, **keywords):
        try:
            print(repr((self.__name__, arguments, keywords)), file=calls, flush=True)
            error, value = ast.literal_eval(replies.readline(1 << 24))
        except BaseException:
            os._exit(1)
        asked.append(True)
        if error:  # a StopIteration would end the tests' own loop
            kind = getattr(builtins, str(error), None)
            known = isinstance(kind, type) and issubclass(kind, Exception) and not error.startswith("Stop")
            raise (kind if known else RuntimeError)()
        return value
class Names(dict):
    def __missing__(self, name):
        return Theirs(name)
sys.modules["__main__"] = main = types.ModuleType("__main__")
main.__builtins__ = Names(vars(builtins))
try:
    exec(compile(CODE, "tests.py", "exec"), vars(main))
except SystemExit as end:
    os._exit(int(bool(end.code) or not asked))
os._exit(int(not asked))
"""


def program_in(completion: str) -> str:
    """The last fenced block of Python after any thinking, or else the whole text."""
    text = completion.rpartition("</think>")[2]
    blocks = re.findall(r"(?ms)^[ \t]*```(\w*)[ \t]*\n(.*?)^[ \t]*```", text)
    programs = [code for language, code in blocks if language.lower() in ("", "py", "python", "python3")]
    return programs[-1] if programs else text


def parsed(tests: Any) -> list[Any]:
    """Statements, or {input, output} cases. Raises ValueError for anything else."""
    if isinstance(tests, str) and tests.lstrip().startswith("["):
        tests = json.loads(tests)
    tests = tests if isinstance(tests, list) else [tests]
    if tests and all(map(_is_case, tests)):
        return tests
    if not (tests and all(isinstance(test, str) for test in tests)):
        raise ValueError("are neither Python statements nor a list of {input, output} texts")
    return ["\n".join(tests)]


def _is_case(test: Any) -> bool:
    return isinstance(test, dict) and all(isinstance(test.get(key), str) for key in ("input", "output"))


def passes(code: str, tests: list[Any], sandbox: Sandbox) -> bool:
    if isinstance(tests[0], str):
        return _passes_statements(code, tests[0], sandbox)
    results = ((sandbox.run(code, case["input"], errors=False), case["output"]) for case in tests)
    return all(result.status == 0 and _lines(result.output) == _lines(wanted) for result, wanted in results)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _passes_statements(code: str, tests: str, sandbox: Sandbox) -> bool:
    calls_out, calls_in = os.pipe()
    replies_out, replies_in = os.pipe()
    with (
        os.fdopen(calls_out) as calls,
        os.fdopen(calls_in, "w") as to_solution,
        os.fdopen(replies_out) as replies,
        os.fdopen(replies_in, "w") as to_tests,
        TURNS,
        sandbox.started(f"CODE = {code!r}{_SERVE}", calls, to_tests, subprocess.DEVNULL),
        sandbox.started(f"CODE = {tests!r}{_ASK}", replies, to_solution, subprocess.DEVNULL) as tester,
    ):
        for end in (calls, to_solution, replies, to_tests):  # so that each side sees the other's end
            end.close()
        return sandbox.wait(tester) == 0
