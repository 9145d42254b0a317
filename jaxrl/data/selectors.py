"""Selectors choose the problems of each step."""

import functools
import logging
import math
from collections import Counter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.problems import Problems
from jaxrl.episodes import Group
from jaxrl.errors import JaxrlError

log = logging.getLogger("jaxrl")


class Choice(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    size: int | None = None  # episodes in the group; None means the recipe's
    max_tokens: int | None = None  # None means the recipe's


class Selector(Protocol):
    """One with state also implements `plugins.Stateful`."""

    def select(self, problems: Problems, count: int, seed: int) -> list[Choice]:
        """The next `count` problems. `seed` is the run's, the same in every call."""

    def observe(self, groups: list[Group]) -> None:
        """Sees each step's groups once they are scored."""


class Shuffle:
    """Every problem once an epoch, in a new order each epoch."""

    def __init__(self) -> None:
        self._drawn = 0

    def select(self, problems: Problems, count: int, seed: int) -> list[Choice]:
        size = len(problems)
        draws = range(self._drawn, self._drawn + count)
        self._drawn += count
        return [Choice(int(_order(size, seed, draw // size)[draw % size])) for draw in draws]

    def observe(self, groups: list[Group]) -> None:
        """The order does not depend on results."""

    def get_state(self) -> Any:
        return {"drawn": self._drawn}

    def set_state(self, state: Any) -> None:
        self._drawn = state["drawn"]


class NoPositiveResampling(Shuffle):
    """ScaleRL: once a group's pass rate reaches `threshold`, its problem is drawn no more."""

    def __init__(self, threshold: float = 0.9) -> None:
        super().__init__()
        self.threshold = threshold
        self._solved: set[int] = set()

    def select(self, problems: Problems, count: int, seed: int) -> list[Choice]:
        if len(self._solved) == len(problems):
            log.warning("Every prompt counts as solved, so all are drawn again.")
            self._solved.clear()
        chosen: list[Choice] = []
        while len(chosen) < count:
            (choice,) = super().select(problems, 1, seed)
            if choice.index not in self._solved:
                chosen.append(choice)
        return chosen

    def observe(self, groups: list[Group]) -> None:
        for group in groups:
            if group.pass_rate is not None and group.pass_rate >= self.threshold:
                self._solved.add(group.draw.problem.index)

    def get_state(self) -> Any:
        return super().get_state() | {"solved": sorted(self._solved)}

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._solved = set(state["solved"])


class _Budget(NamedTuple):
    most: int  # the recipe's group size
    limit: int  # and its limit of tokens
    size: int = 0
    longest: int = 0  # of its right episodes


class AdaptiveBudget(Shuffle):
    """DART: above a pass rate of `threshold`, a problem's group shrinks evenly towards two episodes.

    Once solved, it gets `margin` times the tokens of its longest right episode.
    """

    def __init__(self, threshold: float = 0.6, margin: float = 1.5) -> None:
        super().__init__()
        self.threshold, self.margin = threshold, margin
        self._budgets: dict[int, _Budget] = {}  # by problem

    def select(self, problems: Problems, count: int, seed: int) -> list[Choice]:
        choices = super().select(problems, count, seed)
        for i, choice in enumerate(choices):
            if own := self._budgets.get(choice.index):
                tokens = min(math.ceil(self.margin * own.longest) or own.limit, own.limit)
                choices[i] = Choice(choice.index, own.size, tokens)
        return choices

    def observe(self, groups: list[Group]) -> None:
        for group in groups:
            draw, rate = group.draw, group.pass_rate
            if rate is not None and draw.problem.index >= 0:
                own = self._budgets.get(draw.problem.index, _Budget(draw.size, draw.max_tokens))
                ease = max(rate - self.threshold, 0) / max(1 - self.threshold, 1e-9)
                size = round(own.most - ease * max(own.most - 2, 0))
                longest = max([own.longest, *(max(e.spent, e.length) for e in group.episodes if e.right)])
                self._budgets[draw.problem.index] = own._replace(size=size, longest=longest)

    def get_state(self) -> Any:
        return super().get_state() | {"budgets": list(self._budgets.items())}

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._budgets = {index: _Budget(*budget) for index, budget in state["budgets"]}


class ByPassRate:
    """Draws, from the problems that `pool` allows, those drawn least often.

    It remembers each problem's pass rates, and starts with those of the run that `model` names, on the same data.
    """

    def __init__(self) -> None:
        self._drawn: Counter[int] = Counter()
        # By problem: its latest pass rate, and their count, sum and sum of squares.
        self._rates: dict[int, list[float]] = {}

    def pool(self, latest: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
        """Some of `shuffled` [problems]. `latest` [problems] are their pass rates in that order, NaN if unseen."""
        raise NotImplementedError

    def select(self, problems: Problems, count: int, seed: int) -> list[Choice]:
        latest, drawn = np.full(len(problems), np.nan), np.zeros(len(problems), int)
        latest[list(self._rates)] = [rates[0] for rates in self._rates.values()]
        drawn[list(self._drawn)] = list(self._drawn.values())
        shuffled = _order(len(problems), seed, 0)
        pool = self.pool(latest[shuffled], shuffled)
        chosen = np.resize(pool[np.argsort(drawn[pool], kind="stable")], count).tolist()
        self._drawn.update(chosen)
        return list(map(Choice, chosen))

    def observe(self, groups: list[Group]) -> None:
        for group in groups:
            if (rate := group.pass_rate) is not None and (index := group.draw.problem.index) >= 0:
                _, count, total, squares = self._rates.get(index, [0.0] * 4)
                self._rates[index] = [rate, count + 1, total + rate, squares + rate**2]

    def inherit(self, problems: Problems, state: Any) -> None:
        self._rates = dict(state.get("rates", ())) if isinstance(state, dict) else {}

    def get_state(self) -> Any:
        return {"draws": list(self._drawn.items()), "rates": list(self._rates.items())}

    def set_state(self, state: Any) -> None:
        self._drawn, self._rates = Counter(dict(state["draws"])), dict(state["rates"])


class Difficulty(ByPassRate):
    """AceReason: problems that are unseen, or whose latest pass rate lies between `low` and `high`."""

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        super().__init__()
        self.low, self.high = low, high

    def pool(self, latest: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
        if (allowed := ~((latest < self.low) | (latest > self.high))).any():
            return shuffled[allowed]
        log.warning("No prompt's pass rate lies between low and high, so all are drawn.")
        return shuffled


class Hardest(ByPassRate):
    """DRIVE: the `keep` problems with the lowest latest pass rates. Unseen ones come first."""

    def __init__(self, keep: int = 64) -> None:
        super().__init__()
        if not (isinstance(keep, int | float) and keep >= 1):
            raise JaxrlError(f"data.selector: keep must be at least 1, but is {keep!r}.")
        self.keep = keep

    def pool(self, latest: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
        return shuffled[np.argsort(np.nan_to_num(latest, nan=-1), kind="stable")[: round(self.keep)]]


class OneExample(ByPassRate):
    """One-shot RLVR: every group is of `row`, counted from 0, or else of the one whose pass rate varied most."""

    def __init__(self, row: int | None = None) -> None:
        super().__init__()
        self.row = row

    def inherit(self, problems: Problems, state: Any) -> None:
        super().inherit(problems, state)
        variances = {
            i: squares / n - (total / n) ** 2 for i, (_, n, total, squares) in self._rates.items() if n > 1
        }
        if self.row is None:
            self.row = max(variances, key=variances.__getitem__, default=0 if len(problems) == 1 else None)
        if self.row not in range(len(problems)):
            raise JaxrlError(
                f"data.selector: one-example needs a `row` from 0 to {len(problems) - 1}, or as `model` a run "
                "that drew this data more than once with the selector `difficulty`."
            )

    def pool(self, latest: np.ndarray, shuffled: np.ndarray) -> np.ndarray:
        return np.array([self.row], int)

    def get_state(self) -> Any:
        return super().get_state() | {"row": self.row}

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self.row = state["row"]


@functools.lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)


SELECTORS = {
    "shuffle": Shuffle,
    "no-positive-resampling": NoPositiveResampling,
    "adaptive-budget": AdaptiveBudget,
    "difficulty": Difficulty,
    "hardest": Hardest,
    "one-example": OneExample,
}
