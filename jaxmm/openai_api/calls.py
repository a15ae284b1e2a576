"""A parsed call: the engine's tasks, and how their results are written, whole or as a stream."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from tokenizers import Tokenizer

from jaxmm.openai_api.logprobs import Offsets, Score, TokenNames, chat_logprobs, completion_logprobs
from jaxmm.outputs.first_space import FirstSpace, first_space_is_the_templates
from jaxmm.outputs.reply import Reply
from jaxmm.request import BASE, Request, Result

if TYPE_CHECKING:
    from jaxmm.engine.entry import Entry

Json = dict[str, Any]
Delta = tuple[Json, Json]  # more fields of a chunk, and its choice


class Piece(NamedTuple):
    """A choice, or the next part of one. `scores` are those of the tokens that the part adds."""

    reply: Reply
    scores: Sequence[Score]
    finish_reason: str | None


class StreamWriter(Protocol):
    """Each method gives server-sent events. A stream ends with `finish` or with `fail`."""

    def start(self) -> str: ...

    def add(self, index: int, piece: Piece) -> str:
        """The next piece of the choice with this index."""

    def finish(self, results: list[Result]) -> str: ...

    def fail(self, body: Json) -> str:
        """`body` is from `error_body`."""


@dataclass
class ApiCall:
    """`tasks` pair each request with its SamplingParams or Pooling. Call `fit` before running them."""

    tasks: list[tuple[Request, Any]]
    _: KW_ONLY
    model: str | None = None
    mix: str | None = None  # the name of one, which runs in place of `model`
    cache_salt: str = ""  # for the caller to give each request
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False  # each chunk has its choice's usage so far
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def fit(self, entry: "Entry") -> None:
        """Settle what depends on the model that will run the tasks: on its head, or its template."""

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        """The body that answers the call, from one result for each task."""
        raise NotImplementedError

    def stream_writer(self, prompts: list[list[int]], tokenizer: Tokenizer) -> StreamWriter:
        """For a call with `stream`, from each choice's prompt."""
        raise NotImplementedError

    def _token_names(self, tokenizer: Tokenizer) -> TokenNames | None:
        """None if the call asks for no log-probabilities."""
        return None if self.tasks[0][1].logprobs is None else TokenNames(tokenizer)

    def _model_name(self, results: list[Result]) -> str:
        return self.model or results[0].adapter or BASE


@dataclass
class TextCall(ApiCall):
    """Choices are numbered through each task's samples in turn."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    return_token_ids: bool = False

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        bare = (
            choice
            for (request, _), result in zip(self.tasks, results, strict=True)
            for choice in self._choices(request, result, tokenizer)
        )
        choices = [{"index": index, **choice} for index, choice in enumerate(bare)]
        head = self._head(self.OBJECT) | {"model": self._model_name(results)}
        return head | {"choices": choices, "usage": self.usage(results)}

    def stream_writer(self, prompts: list[list[int]], tokenizer: Tokenizer) -> StreamWriter:
        return ChunkStream(self, prompts, tokenizer)

    def chunk_writer(
        self, index: int, prompt_token_ids: list[int], tokenizer: Tokenizer
    ) -> Callable[[Piece], list[Json]]:
        """Turns one choice's pieces, in order, into the chunks of a stream."""
        head = self._head(self.CHUNK_OBJECT) | ({"usage": None} if self.include_usage else {})
        deltas = self._delta_writer(prompt_token_ids, tokenizer)
        generated = 0

        def write(piece: Piece) -> list[Json]:
            nonlocal generated
            generated += self._num_generated(piece.scores)
            if self.include_usage and self.continuous_usage:
                head["usage"] = _counts(len(prompt_token_ids), generated)
            return [head | outer | {"choices": [{"index": index, **each}]} for outer, each in deltas(piece)]

        return write

    def usage_chunk(self, results: list[Result]) -> Json:
        return self._head(self.CHUNK_OBJECT) | {"choices": [], "usage": self.usage(results)}

    def usage(self, results: list[Result]) -> Json:
        samples = [sample for result in results for sample in result.samples]
        prompt = sum(len(result.prompt_token_ids) for result in results)
        completion = sum(self._num_generated(sample.token_ids) for sample in samples)
        cached = sum(result.cached_tokens for result in results)
        usage = _counts(prompt, completion) | {"prompt_tokens_details": {"cached_tokens": cached}}
        if self.tasks[0][0].prediction is not None:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in samples),
                "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in samples),
            }
        return usage

    def _head(self, kind: str) -> Json:
        return {"id": self.ID_PREFIX + self.id, "object": kind, "created": self.created, "model": self.model}

    def _num_generated(self, tokens: Sequence[Any]) -> int:
        return len(tokens)

    def _ids(self, name: str, ids: list[int]) -> Json:
        return {name: ids} if self.return_token_ids else {}

    def _choices(self, request: Request, result: Result, tokenizer: Tokenizer) -> Iterator[Json]:
        raise NotImplementedError

    def _delta_writer(self, prompt: list[int], tokenizer: Tokenizer) -> Callable[[Piece], Iterator[Delta]]:
        raise NotImplementedError


class ChunkStream:
    """The `StreamWriter` of chats and completions."""

    DONE = "data: [DONE]\n\n"

    def __init__(self, call: TextCall, prompts: list[list[int]], tokenizer: Tokenizer) -> None:
        self._call = call
        self._writers = [call.chunk_writer(index, prompt, tokenizer) for index, prompt in enumerate(prompts)]

    def start(self) -> str:
        return ""

    def add(self, index: int, piece: Piece) -> str:
        return "".join(map(server_sent_event, self._writers[index](piece)))

    def finish(self, results: list[Result]) -> str:
        usage = server_sent_event(self._call.usage_chunk(results)) if self._call.include_usage else ""
        return usage + self.DONE

    def fail(self, body: Json) -> str:
        return server_sent_event(body) + self.DONE  # OpenAI's clients raise on an event like this.


@dataclass
class ChatCall(TextCall):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    drop_first_space: bool = False

    def fit(self, entry: "Entry") -> None:
        if self.drop_first_space:
            ((request, params),) = self.tasks
            self.drop_first_space = first_space_is_the_templates(request, params, entry.builder)

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        prompt_ids = self._ids("prompt_token_ids", results[0].prompt_token_ids)
        return super().response(results, tokenizer) | prompt_ids

    def _choices(self, request: Request, result: Result, tokenizer: Tokenizer) -> Iterator[Json]:
        names = self._token_names(tokenizer)
        for piece in map(whole_piece, result.samples):
            message = {"role": "assistant", **self._content(piece.reply, FirstSpace()), "refusal": None}
            if calls := piece.reply.tool_calls:
                message |= {"content": message["content"] or None, "tool_calls": list(calls)}
            yield {"message": message, **self._beside_message(piece, names, has_calls=bool(calls))}

    def _delta_writer(self, prompt: list[int], tokenizer: Tokenizer) -> Callable[[Piece], Iterator[Delta]]:
        names = self._token_names(tokenizer)
        first_space = FirstSpace()
        num_calls = 0
        # In a chunk of its own, since OpenAI's client counts a first chunk's log-probabilities twice.
        opening = [(self._ids("prompt_token_ids", prompt), _bare_delta(role="assistant", content=""))]

        def write(piece: Piece) -> Iterator[Delta]:
            nonlocal num_calls
            if opening:
                yield opening.pop()
            content = self._content(piece.reply, first_space)
            for call in piece.reply.tool_calls:
                function = call["function"]
                index = {"index": num_calls}
                named = index | call | {"function": function | {"arguments": ""}}
                yield {}, _bare_delta(**content, tool_calls=[named])
                yield {}, _bare_delta(tool_calls=[index | {"function": {"arguments": function["arguments"]}}])
                content = {}
                num_calls += 1
            yield {}, {"delta": content, **self._beside_message(piece, names, has_calls=num_calls > 0)}

        return write

    def _content(self, reply: Reply, first_space: FirstSpace) -> Json:
        text = first_space.drop(reply.text) if self.drop_first_space else reply.text
        return {"content": text} | ({"reasoning": reply.reasoning} if reply.reasoning else {})

    def _beside_message(self, piece: Piece, names: TokenNames | None, *, has_calls: bool) -> Json:
        reason = "tool_calls" if has_calls and piece.finish_reason == "stop" else piece.finish_reason
        ids = self._ids("token_ids", [token for token, _, _ in piece.scores])
        return {"logprobs": names and chat_logprobs(piece.scores, names), "finish_reason": reason, **ids}


@dataclass
class CompletionCall(TextCall):
    ID_PREFIX = "cmpl-"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    echo: bool = False
    prompt_only: bool = False  # the engine makes one token, which is dropped

    def _num_generated(self, tokens: Sequence[Any]) -> int:
        return 0 if self.prompt_only else len(tokens)

    def _choices(self, request: Request, result: Result, tokenizer: Tokenizer) -> Iterator[Json]:
        ids = result.prompt_token_ids
        prompt = ""
        echoed = None
        if self.echo:
            prompt = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(ids, False)
            if names := self._token_names(tokenizer):
                scores = zip(ids, result.prompt_logprobs or [], result.top_prompt_logprobs or [], strict=True)
                echoed = completion_logprobs(list(scores), names, Offsets.in_prompt(prompt, ids, tokenizer))
        for sample in result.samples:
            ((_, choice),) = self._delta_writer(ids, tokenizer, start=len(prompt))(whole_piece(sample))
            choice["text"] = prompt + choice["text"]
            if echoed:
                choice["logprobs"] = {key: echoed[key] + values for key, values in choice["logprobs"].items()}
            yield choice

    def _delta_writer(
        self, prompt: list[int], tokenizer: Tokenizer, start: int = 0
    ) -> Callable[[Piece], Iterator[Delta]]:
        if names := self._token_names(tokenizer):
            offsets = Offsets(tokenizer, prompt, self.tasks[0][1].skip_special_tokens, start)
        opening = [self._ids("prompt_token_ids", prompt)]

        def write(piece: Piece) -> Iterator[Delta]:
            reply, scores, reason = Piece(Reply(""), [], "length") if self.prompt_only else piece
            tokens = [token for token, _, _ in scores]
            logprobs = names and completion_logprobs(scores, names, [offsets.add(token) for token in tokens])
            ids = self._ids("token_ids", tokens)
            if opening:
                ids |= opening.pop()
            yield {}, {"text": reply.text, "logprobs": logprobs, "finish_reason": reason, **ids}

        return write


def server_sent_event(content: Json) -> str:
    # ASCII, since some clients take U+2028 and its like for the end of a line.
    return f"data: {json.dumps(content)}\n\n"


def _bare_delta(**delta: Any) -> Json:
    return {"delta": delta, "logprobs": None, "finish_reason": None}


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def whole_piece(sample: Result) -> Piece:
    scores = itertools.zip_longest(sample.token_ids, sample.logprobs or [], sample.top_logprobs or [])
    reply = Reply(sample.text, sample.reasoning, tuple(sample.tool_calls))
    return Piece(reply, list(scores), sample.finish_reason)
