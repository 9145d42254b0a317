"""OpenAI's requests, checked and turned into jobs for a backend."""

import abc
import secrets
import zlib
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from jaxrl.config.schema import Data, OneOrMany
from jaxrl.data.prompts import Encoder, checked
from jaxrl.episodes import Finish, Ids
from jaxrl.models.folder import Description
from jaxrl.rollouts.rollout import checked_ids
from jaxrl.sampler.request import Sampling

MOST_CHOICES = 128
_HOPELESS_RATIO = 64  # characters a token; tokenising megabytes takes seconds
# Settings that would change the answer and are not supported, with the values that change nothing.
_NEUTRAL: dict[str, tuple] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    # vLLM's, which clients of self-hosted models send.
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
}


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        self.status, kind = status, "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Job(NamedTuple):
    context: Ids
    limit: int
    sampling: Sampling
    key: tuple[int, int]


class Progress(NamedTuple):
    job: int
    tokens: Ids  # all so far
    logprobs: np.ndarray
    finish: Finish | None


class Backend(abc.ABC):
    """`room` is the most tokens that a prompt and its answer may have."""

    def __init__(self, name: str, model: Description, data: Data, room: int) -> None:
        self.name, self.model, self.data, self.room = name, model, data, room

    def too_long(self, size: str) -> Refusal:
        # Clients such as LiteLLM know an overflow by OpenAI's opening words.
        message = f"This model's maximum context length is {self.room} tokens, and the prompt has {size}."
        return Refusal(message, code="context_length_exceeded")

    def has_room(self, jobs: list[Job]) -> bool:
        return True

    @abc.abstractmethod
    def generate(self, jobs: list[Job], stream: bool) -> AsyncIterator[Progress]:
        """Ends once every job has its finish. Closing it early gives up the jobs."""


class Body(BaseModel):
    """What both kinds of request have. A null stands for the default."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)  # below 1 is off
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], OneOrMany] = Field(
        [], max_length=16
    )
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}

    def contexts(self, backend: Backend) -> list[Ids]:
        raise NotImplementedError

    def limit(self) -> int | None:
        return self.max_tokens

    def jobs(self, backend: Backend) -> list[Job]:
        for name, neutral in _NEUTRAL.items():
            if (value := getattr(self, name, neutral[0])) not in neutral:
                raise Refusal(
                    f"{name}={value!r:.80} is not supported.", param=name, code="unsupported_parameter"
                )
        temperature = self.temperature * (self.temperature > 1e-6 and self.top_p > 0)
        top_k = self.top_k if self.top_k > 0 else None
        sampling = Sampling(temperature, top_k, self.top_p or 1, backend.model.stop_ids, tuple(self.stop))
        seed = secrets.randbits(32) if self.seed is None else zlib.crc32(b"%d" % self.seed)
        jobs: list[Job] = []
        for context in self.contexts(backend):
            if len(context) >= backend.room:
                raise backend.too_long(f"{len(context)} tokens")
            limit = min(self.limit() or backend.room, backend.room - len(context))
            jobs += [Job(context, limit, sampling, (seed, len(jobs) + i)) for i in range(self.n)]
        return jobs


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=5)

    def contexts(self, backend: Backend) -> list[Ids]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if len(prompts) * self.n > MOST_CHOICES:
            raise Refusal(f"A request may have {MOST_CHOICES} choices in all.", param="prompt")
        encoder = Encoder(backend.model.tokenizer, Data(chat=False), backend.model.arch.vocab)
        return [
            encoder.ids(_short(prompt, backend))
            if isinstance(prompt, str)
            else checked_ids(prompt, backend.model.arch.vocab)
            for prompt in prompts
        ]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def plain(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": self.role.replace("developer", "system"), "content": text or ""} | calls


class _Function(BaseModel):
    name: str
    description: str | None = ""
    parameters: dict[str, Any] | None = {"type": "object", "properties": {}}


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    tools: list[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}  # others could replace the template

    @property
    def offered(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools if self.tool_choice != "none"]

    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def contexts(self, backend: Backend) -> list[Ids]:
        messages, data = [message.plain() for message in self.messages], backend.data
        _short(repr([messages, self.offered]), backend)
        if data.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": data.system})
        tools = {"tools": self.offered} if self.offered else {}
        data = data.model_copy(
            update={"template_kwargs": {**data.template_kwargs, **self.chat_template_kwargs, **tools}}
        )
        return [Encoder(backend.model.tokenizer, data, backend.model.arch.vocab).ids(checked(messages))]


def _short(text: str, backend: Backend) -> str:
    if len(text) > _HOPELESS_RATIO * backend.room:
        raise backend.too_long(f"{len(text)} characters")
    return text
