"""The built-in rewards. Each ignores keywords that it does not use, as TRL requires."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxrl.errors import JaxrlError
from jaxrl.rewards import puzzles, unit_tests, verifier
from jaxrl.rewards.answers import final_answer, gold_text, math_gold, same_number, tagged
from jaxrl.rewards.worker import Lost
from jaxrl.sandbox import Sandbox

Completion = str | Sequence[dict[str, Any]]

BOXED = r"\\boxed\{(?!\s*\})[^}]{1,1000}+\}"


def math(
    completions: Sequence[Completion],
    answer: Sequence[Any],
    *,
    timeout: float = verifier.SECONDS_PER_ANSWER,
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """1.0 where the final answer equals the gold as mathematics, else 0.0. None for an unreadable gold.

    An answer that takes over `timeout` seconds to compare is wrong. Were it None, a policy could escape
    the penalty for a wrong answer by writing a tower of powers.
    """
    pairs = [(math_gold(gold), final_answer(text)) for text, gold in _with_golds(completions, answer)]
    verdicts: dict[tuple[str, str], bool | Lost | None] = {}
    hard = []
    for gold, given in dict.fromkeys(pairs):
        if not gold:
            verdicts[gold, given] = None
        elif (verdict := same_number(gold, given) if given else False) is not None:
            verdicts[gold, given] = verdict
        else:
            hard.append((gold, given))
    if hard:
        verdicts.update(zip(hard, verifier.pool().map(timeout, "equal", hard), strict=True))
    results = [verdicts[pair] for pair in pairs]
    if log_metric and results:
        log_metric("timeouts", sum(isinstance(result, Lost) for result in results) / len(results))
    return [None if result is None else float(result is True) for result in results]


def exact(completions: Sequence[Completion], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1.0 where the completion, or its last `<answer>`, is the gold once both are stripped. None for no gold."""
    pairs = [(tagged(text).strip(), gold_text(gold)) for text, gold in _with_golds(completions, answer)]
    return [float(text == gold) if gold else None for text, gold in pairs]


def format(completions: Sequence[Completion], *, pattern: str = BOXED, **_: Any) -> list[float | None]:
    """1.0 where the regular expression is found in the completion, else 0.0. A dot matches newlines too."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise JaxrlError(f"reward: the pattern {pattern!r} is not a regular expression: {error}.") from None
    return [float(compiled.search(text_of(completion)) is not None) for completion in completions]


def exploration(
    completion_ids: Sequence[Sequence[int]], *, cost: float = 20.0, **_: Any
) -> list[float | None]:
    """RLSP: -cost / tokens, which favours longer reasoning and levels off."""
    return [-cost / max(len(ids), 1) for ids in completion_ids]


def countdown(
    completions: Sequence[Completion], numbers: Sequence[Sequence[int]], target: Sequence[int], **_: Any
) -> list[float | None]:
    """1.0 where the answer uses each of `numbers` once, with + - * / and brackets, to make `target`."""
    rows = zip(completions, numbers, target, strict=True)
    return [float(puzzles.makes(tagged(text_of(text)), given, goal)) for text, given, goal in rows]


def sudoku(completions: Sequence[Completion], puzzle: Sequence[str], **_: Any) -> list[float | None]:
    """1.0 where the answer's digits complete `puzzle`, whose blanks are _, . or 0. Any valid completion counts."""
    rows = zip(completions, puzzle, strict=True)
    return [float(puzzles.completes(tagged(text_of(text)), grid)) for text, grid in rows]


def gym(
    completions: Sequence[Completion], gym_task: Sequence[str], gym_seed: Sequence[int], **_: Any
) -> list[float | None]:
    """reasoning-gym's own score of the last `<answer>`, for the rows of `task:gym/NAME`. A time-out is wrong."""
    answers = [tagged(text_of(completion)).strip() for completion in completions]
    calls = list(zip(gym_task, gym_seed, answers, strict=True))
    scores = verifier.pool(puzzles.GYM).map(2 * verifier.SECONDS_PER_ANSWER, "score", calls)
    return [0.0 if isinstance(score, Lost) else score for score in scores]


def code(
    completions: Sequence[Completion],
    tests: Sequence[Any],
    *,
    seconds: float = 5.0,
    megabytes: int = 512,
    isolation: str = "bubblewrap",
    **_: Any,
) -> list[float | None]:
    """1.0 where the last block of Python passes all `tests` in the sandbox, each run within `seconds`."""
    sandbox = Sandbox(seconds, megabytes, isolation=isolation)

    def score(completion: Completion, own: Any) -> float:
        program = unit_tests.program_in(text_of(completion))
        return float(unit_tests.passes(program, unit_tests.parsed(own), sandbox))

    with ThreadPoolExecutor() as threads:
        return list(threads.map(score, completions, tests))


BUILTINS: dict[str, Callable[..., list[float | None]]] = {
    reward.__name__: reward for reward in (math, exact, format, exploration, countdown, sudoku, gym, code)
}


def _with_golds(completions: Sequence[Completion], answer: Sequence[Any]) -> list[tuple[str, Any]]:
    if isinstance(completions, str) or isinstance(answer, str) or len(completions) != len(answer):
        raise JaxrlError("`completions` and `answer` must be lists of the same length.")
    return list(zip(map(text_of, completions), answer, strict=True))


def text_of(completion: Completion) -> str:
    """Of a conversation, the assistant's last message: a tool's output is not the model's answer."""
    if isinstance(completion, str):
        return completion
    said = [message.get("content") for message in completion if message.get("role") in (None, "assistant")]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
