"""Finding the prompt and the answer among a row's columns."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.config import schema
from jaxrl.data import examples, prompts
from jaxrl.data.files import WrittenFloat
from jaxrl.data.rows import Row, RowError, found_in
from jaxrl.episodes import Prompt
from jaxrl.errors import JaxrlError

_ANSWER, _MESSAGES = "answer", "messages"
_VERL_ANSWER = "reward_model.ground_truth"


class Columns:
    """Splits rows into the prompt and the rest, and remembers the names that it has met."""

    def __init__(
        self,
        settings: schema.Data,
        text: bool,
        supervised: bool = False,
        taught: bool = False,
        paired: bool = False,
        required: Mapping[str, type] | None = None,
    ) -> None:
        self._pair = (settings.chosen, settings.rejected) if paired else ()
        self._required = required or {}
        self._prompt, self._answer, self._text = settings.prompt, settings.answer, text
        self._tools = bool(settings.template_kwargs.get("tools"))
        self._completion, self._taught = settings.completion, taught
        self._whole = supervised or settings.prompt == _MESSAGES  # whether a conversation holds its answer
        answers = [_ANSWER, _VERL_ANSWER] if settings.answer == _ANSWER else [settings.answer]
        # A column's own name may hold a dot, so the whole name is tried before the path.
        self._paths = [path for name in answers for path in ([name], name.split("."))]
        self._renames = functools.lru_cache(self._match)
        self._met: set[str] = set()
        self._answered = False

    def split(self, row: Row) -> tuple[Prompt, Row]:
        row = {name: row[written] for name, written in self._renames(tuple(row))}
        for path in self._paths:
            if (holder := _holder(row, path)) is not None:
                if self._text:
                    holder[path[-1]] = _as_written(holder[path[-1]])
                row[_ANSWER] = holder[path[-1]]
                self._answered = True
                break
        for name, kind in self._required.items():
            row[name] = _checked(row, name, kind)
        if self._pair and (self._taught or self._pair[0] in row):
            row |= {name: _as_written(row[name]) for name in self._pair if name in row}
            prompt, row = examples.separate_pair(row.pop(self._prompt, None), row, *self._pair)
            self._met.update(row)
            return prompt, row
        prompt = prompts.checked(row.pop(self._prompt))
        if self._taught:
            if self._completion in row:
                row[self._completion] = _as_written(row[self._completion])
            prompt, row = examples.separate(prompt, row, self._completion, self._tools)
            self._met.update(row)
        elif self._whole and not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            prompt = prompts.checked(prompt[:-1])  # the answer must not reach the model
        return prompt, row

    def names(self) -> list[str]:
        """The columns of all rows so far, without the prompt."""
        if self._answer != _ANSWER and not self._answered:
            raise JaxrlError(_missing("data.answer", self._answer, sorted(self._met)))
        return sorted((self._met | {_ANSWER} if self._answered else self._met) - {self._prompt})

    def _match(self, written: tuple[str, ...]) -> list[tuple[str, str]]:
        """(name, name as written) per column, sorted so that the order of columns leaves the digest alone."""
        named = [self._prompt, *(path[0] for path in self._paths), *self._pair, *self._required]
        wanted = {name.casefold(): name for name in named}
        if self._taught:
            wanted[self._completion.casefold()] = self._completion
        present = {str(name).strip().casefold() for name in written}
        if self._prompt == "prompt" and "prompt" not in present and _MESSAGES in present and not self._pair:
            wanted[_MESSAGES], self._whole = "prompt", True
        names: dict[str, str] = {}
        for column in written:
            name = str(column).strip()
            if (spelling := wanted.get(name.casefold(), name)) not in written:
                name = spelling
            if name in names:
                raise RowError(f"the columns {names[name]!r} and {column!r} both stand for {name!r}.")
            if name:  # a spreadsheet's row numbers have no name
                names[name] = column
        if self._prompt not in names and not (self._pair and self._pair[0] in names):
            raise RowError(_missing("data.prompt", self._prompt, names))
        self._met.update(names)
        return sorted(names.items())


def _holder(row: Any, path: list[str]) -> Row | None:
    """The dict that has the last key of `path`, if the path exists."""
    for key in path[:-1]:
        row = row.get(key) if isinstance(row, dict) else None
    return row if isinstance(row, dict) and path[-1] in row else None


def _checked(row: Row, name: str, kind: type) -> str | float:
    value = _as_written(row.get(name))
    if kind is str and isinstance(value, str) and value.strip():
        return value
    with contextlib.suppress(TypeError, ValueError):
        if kind is float and math.isfinite(number := float(row.get(name))):  # type: ignore[arg-type]
            return number
    wanted = "text" if kind is str else "a number"
    raise RowError(
        f"the algorithm needs {wanted} in {name!r}, which is {found_in(row, name, value)}. "
        "Its plug-in's option `column` names another."
    )


def _as_written(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return value.text
    return json.dumps(value) if isinstance(value, int | float) else value


def _missing(key: str, name: str, columns: Iterable[str]) -> str:
    return f"there is no column {name!r}. Set {key} to one of the columns: {list(columns)}."
