"""Checking the golds of a data set before a built-in reward meets them."""

import ast
import logging
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from jaxrl.errors import JaxrlError
from jaxrl.rewards import unit_tests, verifier
from jaxrl.rewards.answers import gold_text, is_plain, math_gold

MAX_SHAPES = 1000  # parsing takes milliseconds each

log = logging.getLogger("jaxrl")


def check_text(golds: Sequence[Any], source: str) -> None:
    for row, gold in enumerate(golds):
        if not gold_text(gold):
            missing = gold is None or isinstance(gold, str | float)
            raise _refusal(source, row, gold, "is empty" if missing else "is neither text nor a number")


def check_math(golds: Sequence[Any], source: str) -> None:
    check_text(golds, source)
    # Golds that differ only in their digits parse alike, so one of each shape stands for the rest.
    shapes: dict[str, tuple[int, Any]] = {}
    for row, gold in enumerate(golds):
        formula = math_gold(gold)
        if is_plain(formula):
            continue
        opened = formula.count("{") - formula.count(r"\{")
        closed = formula.count("}") - formula.count(r"\}")
        if not formula or opened != closed:
            raise _unreadable(source, row, gold)
        shapes.setdefault(re.sub("[0-9]+", "1", formula), (row, gold))
    parsed = list(shapes.values())[:MAX_SHAPES]
    calls = [(math_gold(gold),) for _, gold in parsed]
    verdicts = verifier.pool().map(verifier.SECONDS_PER_ANSWER, "readable", calls)
    for (row, gold), readable in zip(parsed, verdicts, strict=True):
        if readable is not True:
            raise _unreadable(source, row, gold)
    if len(shapes) > MAX_SHAPES:
        log.info(
            f"{source}: parsed {MAX_SHAPES} of the {len(shapes)} forms of gold. "
            "Any other that cannot be parsed will be left unscored."
        )


def check_tests(tests: Sequence[Any], source: str) -> None:
    for row, own in enumerate(tests):
        try:
            first = unit_tests.parsed(own)[0]
            if isinstance(first, str) and not _can_fail(ast.parse(first)):
                raise ValueError(
                    "never run an assertion. If they define a function that does, call it at the end"
                )
        except (ValueError, SyntaxError) as error:
            fault = f"are not Python: {error.msg}" if isinstance(error, SyntaxError) else error
            raise JaxrlError(f"{source}, row {row + 1}: the tests {fault}.") from None


def _can_fail(module: ast.Module) -> bool:
    """Whether it asserts something, or calls a function of its own or unittest's `main`."""
    defined = {x.name for x in module.body if isinstance(x, ast.FunctionDef)} | {"main", "unittest.main"}
    running = (x for x in module.body if not isinstance(x, ast.FunctionDef | ast.ClassDef))
    return any(
        isinstance(node, ast.Assert) or (isinstance(node, ast.Call) and ast.unparse(node.func) in defined)
        for statement in running
        for node in ast.walk(statement)
    )


def _unreadable(source: str, row: int, gold: Any) -> JaxrlError:
    return _refusal(source, row, gold, "cannot be parsed as mathematics (the reward `exact` compares text)")


def _refusal(source: str, row: int, gold: Any, fault: str) -> JaxrlError:
    return JaxrlError(
        f"{source}, row {row + 1}: the answer {reprlib.repr(gold)} {fault}. "
        "Fix or remove the row, or name another column with data.answer."
    )
