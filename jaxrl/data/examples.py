"""Episodes that come from the data and not from the sampler."""

import itertools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from jaxrl.config import schema
from jaxrl.data import prompts
from jaxrl.data.rows import Row, RowError, found_in
from jaxrl.episodes import Call, Episode, Problem, Prompt
from jaxrl.models.folder import Description
from jaxrl.models.tool_calls import CallFormat, ToolCall
from jaxrl.rollouts.rollout import checked_ids, given_call

COMPLETION = "completion"
_START = "completion_start"  # the first of the prompt's messages that is trained on
_REJECTED = "completion_rejected"
Teach = Callable[..., list[Call]]


def separate(prompt: Prompt, row: Row, column: str, tools: bool = False) -> tuple[Prompt, Row]:
    """The prompt before the last answer, and the row with that answer's text as its `completion`.

    A row has a completion column, with text or messages, or else its prompt is a whole conversation.
    """
    completion = row.get(column)
    if isinstance(completion, str) and completion.strip():
        return prompt, row | {COMPLETION: completion}
    if isinstance(prompt, str) or not isinstance(completion, list | None):
        found = found_in(row, column, completion)
        raise RowError(f"supervised training needs text in {column!r} (data.completion), which is {found}.")
    following: Any = prompts.checked(completion) if completion else []
    *messages, last = prompt + following
    if last["role"] != "assistant" or not _said(last) or not messages:
        raise RowError(
            "the conversation must end with an assistant's text, after at least one other message."
        )
    start = len(prompt) if completion else 1
    if not tools and any(message.get("tool_calls") for message in [*messages[start:], last]):
        raise RowError("tool calls cannot be trained on unless agent.tools offers the tools.")
    return messages, row | {COMPLETION: _said(last), _START: start}


def separate_pair(prompt: Any, row: Row, *columns: str) -> tuple[Prompt, Row]:
    """The prompt, and the row with its two answers' texts. Each is text, a message, or a whole conversation."""
    sides = []
    for column in columns:
        answer, before = row.get(column), prompt
        if isinstance(answer, list) and answer:
            *earlier, last = cast(list, prompts.checked(answer))
            if last["role"] != "assistant" or last.get("tool_calls"):
                raise RowError(f"{column!r} must end with an assistant's text.")
            answer, before = _said(last), earlier or prompt
            if earlier and isinstance(prompt, list) and earlier[: len(prompt)] != prompts.checked(prompt):
                before = prompt + earlier
        if not (isinstance(answer, str) and answer.strip()):
            found = found_in(row, column, answer)
            raise RowError(
                f"a pair needs an answer in {column!r} (data.chosen, data.rejected), which is {found}."
            )
        if before is None:
            raise RowError(
                "the pair has no prompt. Set data.prompt, or give both answers as whole conversations."
            )
        sides.append((prompts.checked(before), answer))
    (prompt, chosen), (other, rejected) = sides
    if prompt != other:
        raise RowError("the two conversations of a pair must be the same up to their last message.")
    rest = {name: value for name, value in row.items() if name not in columns}
    return prompt, rest | {COMPLETION: chosen, _REJECTED: rejected}


def _said(message: dict[str, Any]) -> str:
    """Tool calls take the usual form, which `Transcriber` turns into the model's."""
    thinking = message.get("reasoning_content")
    calls = list(map(ToolCall.of, message.get("tool_calls") or ()))
    text = CallFormat().write(message.get("content") or "", calls)
    return f"<think>\n{thinking.strip()}\n</think>\n\n{text}" if thinking and text else text


def answers(prompt: Prompt, row: Row) -> list[tuple[Prompt, str]]:
    """Each answer that is trained on, with what came before it."""
    found: list[tuple[Prompt, str]] = []
    if not isinstance(prompt, str):
        turns = range(row.get(_START) or len(prompt), len(prompt))
        found += [(prompt[:i], _said(prompt[i])) for i in turns if prompt[i]["role"] == "assistant"]
    return found + [(prompt, row[name]) for name in (_REJECTED, COMPLETION) if row.get(name)]


def reading(model: Description, data: schema.Data, prompt: Prompt, text: str) -> tuple[Any, Any]:
    """A reward model's (context, tokens). Its one target stands after the end, and so is scored there."""
    ids = model.scored_ids(
        prompt, text, system=data.system, chat=data.chat, template_kwargs=data.template_kwargs
    )
    return checked_ids(ids, model.arch.vocab), np.zeros(1, np.int32)


class Transcriber:
    """Turns an answer into the calls in which the rollout program would have written it."""

    def __init__(self, model: Description, data: schema.Data, program: Any, chains: bool = False) -> None:
        """With `chains`, each of a conversation's contexts goes on from the one before."""
        self._model, self._data = model, data
        self._encoder = prompts.Encoder(model.tokenizer, data, model.arch.vocab)
        self._lessons, self._chains = getattr(program, "lessons", None), chains
        self._end_of_turn = model.tokenizer.end_of_turn(model.stop_ids)

    def __call__(self, prompt: Prompt, text: str, before: Call | None = None) -> list[Call]:
        """`before` is the conversation's previous answer. An agent goes on from its ids, as it does when it plays."""
        if self._model.arch.scalar:
            return [self._call(*reading(self._model, self._data, prompt, text))]
        tokenizer, context = self._model.tokenizer, self._encoder.ids(prompt).tolist()
        if self._data.template_kwargs.get("tools"):
            text = CallFormat().rewritten(text, lambda call: tokenizer.call_format.write("", [call]))
        if before and self._chains and not isinstance(prompt, str):
            replies = list(itertools.takewhile(lambda m: m["role"] != "assistant", reversed(prompt)))
            replies.reverse()
            seen = tokenizer.following(replies, self._model.stop_ids, self._data.template_kwargs)
            context = np.concatenate([before.context, before.tokens, seen]).tolist()
        if self._lessons:
            (_, whole), *others = self._lessons(tokenizer.encode, context, text)
        else:
            whole, others = tokenizer.encode(text).tolist(), []
        is_chat = self._data.chat or not isinstance(prompt, str)
        end = self._end_of_turn if is_chat else self._model.stop_ids[:1]
        return [self._call(*pair) for pair in [(context, [*whole, *end]), *others]]

    def _call(self, context: list[int], tokens: list[int]) -> Call:
        return given_call(np.array(context, np.int32), tokens, self._model.arch.known_ids)


def demonstration(problem: Problem, teach: Teach) -> list[Episode]:
    """Each answer is taught in the context that the model would have had, whatever a template does to history."""
    calls: list[Call] = []
    latest: list[Call] = []
    for prompt, text in answers(problem.prompt, problem.columns):
        calls += (latest := teach(prompt, text, *latest[:1]))  # an answer's first call holds all of it
    return [Episode(calls, calls[0].tokens[:0], problem.columns[COMPLETION], reward=1.0)]


class Rated:
    """Demonstrations, each with the number in `column` as its reward."""

    def __init__(self, column: str = "reward") -> None:
        self.column, self.columns = column, {column: float}

    def __call__(self, problem: Problem, teach: Teach) -> list[Episode]:
        (episode,) = demonstration(problem, teach)
        episode.reward = problem.columns[self.column]
        return [episode]


class Pairs:
    """The chosen answer with a reward of 1, and the rejected one with 0. `scalar` makes the model a reward model."""

    paired = True

    def __init__(self, scalar: bool = False) -> None:
        self.scalar = scalar

    def __call__(self, problem: Problem, teach: Teach) -> list[Episode]:
        texts = {1.0: problem.columns[COMPLETION], 0.0: problem.columns[_REJECTED]}
        return [
            Episode(teach(problem.prompt, text), problem.ids[:0], text, reward=r) for r, text in texts.items()
        ]


EXAMPLES = {"demonstration": demonstration, "rated": Rated, "pairs": Pairs}
