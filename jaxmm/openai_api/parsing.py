"""A request's body becomes a `ApiCall`. Every field is used, known to be harmless, or refused by name."""

import reprlib
from collections.abc import Callable, Collection
from typing import Any

from jaxmm.errors import InputError
from jaxmm.inputs.messages import ROLES, as_parts, parse_messages, take_videos
from jaxmm.openai_api import bodies
from jaxmm.openai_api.bodies import MAX_SEQUENCES
from jaxmm.openai_api.calls import ApiCall, ChatCall, CompletionCall
from jaxmm.openai_api.errors import ApiError
from jaxmm.openai_api.pooled import ClassifyCall, EmbeddingCall, RerankCall, ScoreCall
from jaxmm.openai_api.responses.body import ResponsesBody
from jaxmm.openai_api.responses.call import ResponseCall
from jaxmm.openai_api.validation import refusal
from jaxmm.request import BASE, Pooling, Request, SamplingParams, checked_cache_salt, mix_name

MAX_N = 128  # as OpenAI's
_ANY_OBJECT = {"type": "object"}


def parse_body(
    url: str, value: Any, *, base_names: Collection[str], logprobs_mode: str | None = None
) -> ApiCall:
    """Raises InputError. `model` is one of `base_names`, an adapter's name, or absent for the default.

    Media are moved out of the messages into each `Request`, where a caller can guard them all.
    """
    if not isinstance(url, str) or url not in _ROUTES:
        raise ApiError(f"The url must be one of {', '.join(URLS)}, not {reprlib.repr(url)}.", status=404)
    kind, make_call = _ROUTES[url]
    body = kind.checked(value)
    if isinstance(body, bodies.SamplingFields) and body.logprobs_mode is None:
        body.logprobs_mode = logprobs_mode
    mix = mix_of(body, base_names)
    call = make_call(body, mix or (BASE if body.model in base_names else body.model))
    call.mix = mix
    call.model = body.model
    call.cache_salt = checked_cache_salt(body.cache_salt)
    return call


def mix_of(body: bodies.ModelBody, base_names: Collection[str]) -> str | None:
    if body.adapter is None:
        return None
    if body.model not in (None, BASE, *base_names):
        raise refusal("adapter", f"needs the served model as model, and not {reprlib.repr(body.model)}.")
    try:
        return mix_name(body.adapter)
    except InputError as error:
        raise ApiError(str(error), param="adapter") from None


def _chat(body: bodies.ChatBody, adapter: str | None) -> ApiCall:
    request = conversation(
        body,
        adapter,
        prediction=_prediction(body),
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        parse_reasoning=body.parse_reasoning,
    )
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "is given, which needs logprobs to be true.")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = _sampling(body, max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
    return ChatCall([(request, params)], drop_first_space=body.drop_first_space, **_delivery(body))


def _response(body: ResponsesBody, adapter: str | None) -> ApiCall:
    chat = _chat(body.as_chat(), adapter)
    return ResponseCall(chat.tasks, stream=chat.stream, settings=body.settings())


def _completion(body: bodies.CompletionBody, adapter: str | None) -> ApiCall:
    prompt_only = body.max_tokens == 0  # with echo, how evaluation harnesses score a text
    params = _sampling(
        body,
        max_tokens=1 if prompt_only else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
    )
    if len(body.prompt) * params.n > MAX_SEQUENCES:
        raise refusal("n", f"times the number of prompts must be at most {MAX_SEQUENCES}.")
    if body.best_of not in (None, params.n):
        raise refusal("best_of", "is not supported, unless it equals n.")
    if body.echo and body.stream:
        raise refusal("echo", "is not supported with stream.")
    options: dict[str, Any] = {"adapter": adapter, "raw": True, "add_special_tokens": body.add_special_tokens}
    tasks = [(Request(prompt, prediction=_prediction(body), **options), params) for prompt in body.prompt]
    return CompletionCall(tasks, echo=body.echo, prompt_only=prompt_only, **_delivery(body))


def _prediction(body: bodies.TextBody) -> str | None:
    return body.prediction.text if body.prediction else None


def _embedding(body: bodies.EmbeddingBody, adapter: str | None) -> ApiCall:
    pooling = Pooling.checked(body.pooling, body.normalize, body.dimensions, body.prompt_name)
    tasks = [(request, pooling._replace(raw=True)) for request in _inputs(body, adapter)]
    return EmbeddingCall(tasks, as_base64=body.encoding_format == "base64")


def _classification(body: bodies.ClassifyBody, adapter: str | None) -> ApiCall:
    tasks = [(request, Pooling("logits")) for request in _inputs(body, adapter)]
    return ClassifyCall(tasks, use_activation=body.use_activation)


def _score(body: bodies.ScoreBody, adapter: str | None) -> ApiCall:
    queries = _passages(body, _name_or_alias(body, "queries", "text_1"), adapter)
    documents = _passages(body, _name_or_alias(body, "documents", "text_2"), adapter)
    if len(queries) not in (1, len(documents)):
        raise refusal("queries", "must hold one query, or one for each document.")
    return ScoreCall([], queries=queries, documents=documents, use_activation=body.use_activation)


def _name_or_alias(body: bodies.ScoreBody, name: str, alias: str) -> str:
    """The one under which the body has the field."""
    given = [each for each in (name, alias) if getattr(body, each)]
    if len(given) != 1:
        raise refusal(name, f"cannot be given beside {alias}." if given else "is required.")
    return given[0]


def _rerank(body: bodies.RerankBody, adapter: str | None) -> ApiCall:
    if len(body.query) > 1:
        raise refusal("query", "must be one query.")
    return RerankCall(
        [],
        queries=_passages(body, "query", adapter),
        documents=_passages(body, "documents", adapter),
        use_activation=body.use_activation,
        top_n=body.top_n,
        return_documents=body.return_documents,
    )


def _passages(body: bodies.PairsBody, name: str, adapter: str | None) -> list[Request]:
    options = {name: getattr(body, name) for name in ("add_special_tokens", "mm_processor_kwargs")}
    requests = []
    for passage in getattr(body, name):
        turn = {"role": "user", "content": passage if isinstance(passage, str) else passage["content"]}
        (message,), images, videos = _without_media([turn], name)
        texts = [part["text"] for part in as_parts(message["content"]) if "text" in part]
        text = "\n".join(texts) if texts else None
        requests.append(Request(text, images=images, videos=videos or None, adapter=adapter, **options))
    return requests


def _inputs(body: bodies.InputBody, adapter: str | None) -> list[Request]:
    if body.messages is None:
        prompts = bodies.Input.checked({"input": body.input}).input
        return [plain_prompt(body, prompt, adapter) for prompt in prompts]
    if body.input not in (None, "", []):
        raise refusal("input", "cannot be given beside messages.")
    return [conversation(body, adapter)]


def plain_prompt(body: bodies.ConversationBody, prompt: Any, adapter: str | None) -> Request:
    for name in sorted(bodies.ConversationBody.model_fields.keys() - bodies.ModelBody.model_fields.keys()):
        if (value := getattr(body, name)) is not None and value not in body.UNSUPPORTED[name]:
            raise refusal(name, "is not supported here. It goes with messages.")
    return Request(prompt, adapter=adapter, add_special_tokens=body.add_special_tokens)


def conversation(body: bodies.ConversationBody, adapter: str | None, **options: Any) -> Request:
    messages, images, videos = _without_media(body.messages, "messages")
    for index, message in enumerate(messages):
        if message["role"] not in ROLES:  # as OpenAI has it
            reason = f"must be one of {', '.join(ROLES)}, not {message['role']!r}."
            raise ApiError(f"messages[{index}].role {reason}", param="messages")
    variables = body.chat_template_kwargs or {}
    if effort := body.reasoning_effort:  # The engine refuses a variable that the template does not read.
        implied = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        variables = implied | variables
    return Request(
        messages=messages,
        images=images,
        videos=videos or None,
        adapter=adapter,
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
        add_special_tokens=body.add_special_tokens,
        chat_template_kwargs=variables or None,
        mm_processor_kwargs=body.mm_processor_kwargs,
        tools=body.tools or None,
        **options,
    )


def _without_media(value: Any, param: str) -> tuple[list[Any], list[Any], list[Any]]:
    """Messages whose parts are bare, their images and their videos."""
    messages, images = parse_messages(value, [])
    videos = take_videos(messages, [])
    for kind, sources in (("An image", images), ("A video", videos)):
        for source in sources:
            if not isinstance(source, str):
                raise ApiError(f"{kind}'s url must be a string, not {reprlib.repr(source)}.", param=param)
    return messages, images, videos


def _sampling(body: bodies.TextBody, **options: Any) -> SamplingParams:
    given = {name: getattr(body, name) for name in bodies.SamplingFields.model_fields}
    options |= {name: value for name, value in given.items() if value is not None}
    if type(body.top_p) in (int, float) and body.top_p == 0:
        options["top_p"] = 1e-30  # Either keeps only the likeliest token.
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    if isinstance(stops, list):
        options["stop"] = [stop for stop in stops if stop != ""]  # An empty one stops nothing.
    structure = body.structured_outputs
    params = SamplingParams(
        **options,
        json_schema=_json_schema(body.response_format, structure),
        disable_any_whitespace=structure.disable_any_whitespace,
        choices=structure.choice,
        regex=structure.regex,
    )
    if params.n > MAX_N:
        raise refusal("n", f"must be at most {MAX_N}, not {params.n}.")
    return params


def _json_schema(form: bodies.ResponseFormat, structure: bodies.StructuredOutputs) -> Any:
    if (form.type == "json_schema") != bool(form.json_schema):
        reason = "needs the type json_schema." if form.json_schema else "is required."
        raise refusal("response_format.json_schema", reason)
    schemas = []
    if form.type != "text":
        schemas.append(form.json_schema.schema_ if form.json_schema else _ANY_OBJECT)
    if structure.json_ is not None:
        schemas.append(structure.json_)
    if structure.json_object:
        schemas.append(_ANY_OBJECT)
    if len(schemas) > 1:
        raise refusal("structured_outputs", "gives a second schema. Give one, there or in response_format.")
    return next(iter(schemas), None)


def _delivery(body: bodies.TextBody) -> dict[str, Any]:
    return {
        "stream": body.stream,
        "include_usage": body.stream_options.include_usage,
        "continuous_usage": body.stream_options.continuous_usage_stats,
        "return_token_ids": body.return_token_ids,
    }


_ROUTES: dict[str, tuple[type[bodies.ModelBody], Callable[[Any, str | None], ApiCall]]] = {
    "/v1/chat/completions": (bodies.ChatBody, _chat),
    "/v1/completions": (bodies.CompletionBody, _completion),
    "/v1/embeddings": (bodies.EmbeddingBody, _embedding),
    "/classify": (bodies.ClassifyBody, _classification),
    **dict.fromkeys(("/score", "/v1/score"), (bodies.ScoreBody, _score)),
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v2/rerank"), (bodies.RerankBody, _rerank)),
    "/v1/responses": (ResponsesBody, _response),
}
URLS = tuple(_ROUTES)
