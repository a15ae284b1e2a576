"""A parsed call: the engine's tasks, and how their results are written, whole or as a stream."""

import base64
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from jaxmm.openai_api.logprobs import Offsets, Score, TokenNames, chat_logprobs, completion_logprobs
from jaxmm.request import BASE, Request, Result

Json = dict[str, Any]


class Piece(NamedTuple):
    """A choice, or the next part of one. `scores` are those of the tokens that the part adds."""

    text: str
    scores: Sequence[Score]
    finish_reason: str | None


@dataclass
class Call:
    """`tasks` pair each request with its SamplingParams or Pooling, which are the same for all."""

    tasks: list[tuple[Request, Any]]
    _: KW_ONLY
    model: str | None = None
    stream: bool = False
    include_usage: bool = False

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        """The body that answers the call, from one result for each task."""
        raise NotImplementedError

    def _model_name(self, results: list[Result]) -> str:
        return self.model or results[0].adapter or BASE


@dataclass
class EmbeddingCall(Call):
    as_base64: bool = False

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        data = []
        for index, result in enumerate(results):
            vector = np.asarray(result.embedding, "<f4")
            embedding = base64.b64encode(vector.tobytes()).decode() if self.as_base64 else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        tokens = sum(len(result.prompt_token_ids) for result in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self._model_name(results), "data": data, "usage": usage}


@dataclass
class TextCall(Call):
    """Choices are numbered through each task's samples in turn."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    OPENING: ClassVar[tuple[Json, ...]] = ()  # what a stream sends before a choice's first piece

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        samples = [(task, sample) for task, result in enumerate(results) for sample in result.samples]
        choices = [
            {"index": index, **self._choice(self.tasks[task][0], sample, tokenizer)}
            for index, (task, sample) in enumerate(samples)
        ]
        head = self._head(self.OBJECT) | {"model": self._model_name(results)}
        return head | {"choices": choices, "usage": self.usage(results)}

    def chunk_writer(
        self, index: int, prompt_token_ids: list[int], tokenizer: Tokenizer
    ) -> Callable[[Piece], list[Json]]:
        """Turns one choice's pieces, in order, into the chunks of a stream."""
        head = self._head(self.CHUNK_OBJECT) | ({"usage": None} if self.include_usage else {})
        delta, opening = self._delta_writer(prompt_token_ids, tokenizer), list(self.OPENING)

        def write(piece: Piece) -> list[Json]:
            choices, opening[:] = [*opening, delta(piece)], []
            return [head | {"choices": [{"index": index, **choice}]} for choice in choices]

        return write

    def usage_chunk(self, results: list[Result]) -> Json:
        return self._head(self.CHUNK_OBJECT) | {"choices": [], "usage": self.usage(results)}

    def usage(self, results: list[Result]) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in results)
        completion = sum(self._num_generated(sample) for result in results for sample in result.samples)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
        }

    def _head(self, kind: str) -> Json:
        return {"id": self.ID_PREFIX + self.id, "object": kind, "created": self.created, "model": self.model}

    def _num_generated(self, sample: Result) -> int:
        return len(sample.token_ids)

    def _token_names(self, tokenizer: Tokenizer) -> TokenNames | None:
        """None if the call asks for no log-probabilities."""
        return None if self.tasks[0][1].logprobs is None else TokenNames(tokenizer)

    def _choice(self, request: Request, sample: Result, tokenizer: Tokenizer) -> Json:
        raise NotImplementedError

    def _delta_writer(self, prompt_token_ids: list[int], tokenizer: Tokenizer) -> Callable[[Piece], Json]:
        raise NotImplementedError


@dataclass
class ChatCall(TextCall):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    # In a chunk of its own, since OpenAI's client counts a first chunk's log-probabilities twice.
    OPENING = ({"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None},)

    def _choice(self, request: Request, sample: Result, tokenizer: Tokenizer) -> Json:
        choice = self._delta_writer([], tokenizer)(_whole(sample))
        return {"message": {"role": "assistant", **choice.pop("delta"), "refusal": None}, **choice}

    def _delta_writer(self, prompt_token_ids: list[int], tokenizer: Tokenizer) -> Callable[[Piece], Json]:
        names = self._token_names(tokenizer)
        return lambda piece: {
            "delta": {"content": piece.text},
            "logprobs": names and chat_logprobs(piece.scores, names),
            "finish_reason": piece.finish_reason,
        }


@dataclass
class CompletionCall(TextCall):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    echo: bool = False
    prompt_only: bool = False  # the engine makes one token, which is dropped

    def _num_generated(self, sample: Result) -> int:
        return 0 if self.prompt_only else len(sample.token_ids)

    def _choice(self, request: Request, sample: Result, tokenizer: Tokenizer) -> Json:
        ids, piece = sample.prompt_token_ids, Piece("", [], "length") if self.prompt_only else _whole(sample)
        if not self.echo:
            return self._delta_writer(ids, tokenizer)(piece)
        prompt = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(ids, False)
        choice = self._delta_writer(ids, tokenizer, start=len(prompt))(piece)
        choice["text"] = prompt + choice["text"]
        if names := self._token_names(tokenizer):
            scores = list(
                zip(ids, sample.prompt_logprobs or [], sample.top_prompt_logprobs or [], strict=True)
            )
            echoed = completion_logprobs(scores, names, Offsets.in_prompt(prompt, ids, tokenizer))
            choice["logprobs"] = {key: echoed[key] + values for key, values in choice["logprobs"].items()}
        return choice

    def _delta_writer(
        self, prompt_token_ids: list[int], tokenizer: Tokenizer, start: int = 0
    ) -> Callable[[Piece], Json]:
        if (names := self._token_names(tokenizer)) is None:
            return lambda piece: {"text": piece.text, "logprobs": None, "finish_reason": piece.finish_reason}
        offsets = Offsets(tokenizer, prompt_token_ids, self.tasks[0][1].skip_special_tokens, start)

        def write(piece: Piece) -> Json:
            starts = [offsets.add(token) for token, _, _ in piece.scores]
            logprobs = completion_logprobs(piece.scores, names, starts)
            return {"text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

        return write


def _whole(sample: Result) -> Piece:
    scores = zip(sample.token_ids, sample.logprobs or [], sample.top_logprobs or [], strict=False)
    return Piece(sample.text, list(scores), sample.finish_reason)
