"""Asking a model behind an OpenAI-compatible endpoint."""

import os
import re
from typing import Any, TypeVar

import openai
from pydantic import BaseModel, ValidationError

from jaxrl.errors import JaxrlError

Reply = TypeVar("Reply", bound=BaseModel)
_RETRIES = 6  # of a request that fails, with growing waits
_ASKS = 3  # for a reply that fits


class Unusable(Exception):
    """The model gave no usable reply to this request. Others may fare better."""


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        self.url, self.model, self._has_answered = url, model, False
        key = os.environ.get("OPENAI_API_KEY") or "none"  # local servers take any
        self._client = openai.OpenAI(base_url=url, api_key=key, max_retries=_RETRIES)

    def ask(self, request: str, form: type[Reply], **context: object) -> Reply:
        """A reply that `form` refuses is sent back with the reason. Its validators get `context`."""
        messages: list = [{"role": "user", "content": request}]
        for _ in range(_ASKS):
            text = self.complete(messages).rpartition("</think>")[2]
            try:
                return form.model_validate_json(text[text.find("{") : text.rfind("}") + 1], context=context)
            except ValidationError as error:
                reasons = "; ".join(problem["msg"] for problem in error.errors())
                messages += [
                    {"role": "assistant", "content": text},
                    {"role": "user", "content": f"That does not fit: {reasons}. Reply with the JSON alone."},
                ]
        raise Unusable

    def complete(self, messages: list, **options: Any) -> str:
        try:
            reply = self._client.chat.completions.create(model=self.model, messages=messages, **options)
            text = reply.choices[0].message.content or ""
            self._has_answered = True
            return text
        except openai.AuthenticationError:  # its message may quote the key
            cause = "it refuses the key in OPENAI_API_KEY"
        except openai.APIStatusError as error:
            # Until one request has worked, a refusal more likely means a wrong address or model.
            own_fault = self._has_answered or re.search("(?i)context|too (long|large)|filter", error.message)
            if error.status_code in (400, 413, 422) and own_fault:
                raise Unusable from error
            cause = error.message[:300]
        except openai.APIError as error:
            cause = str(error)[:300]
        except (AttributeError, IndexError, TypeError):
            cause = "it gave no chat completion"
        raise JaxrlError(
            f"{self.url} failed: {cause.rstrip('.')}. Finished work is kept, so run the command again."
        )
