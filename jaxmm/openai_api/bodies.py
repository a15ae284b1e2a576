"""The fields of each route. Where one is `Any`, `Request` or `SamplingParams` checks it, as in Python."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from jaxmm.openai_api.validation import Body
from jaxmm.request import MAX_LOGPROBS

MAX_SEQUENCES = 2048  # OpenAI's limit on the inputs of one call
MAX_MESSAGES = 2048  # A template's time may grow with their square.
MAX_STOPS = 256  # each is tried at every token, while the whole batch waits


def _at_most(items: list[Any], most: int) -> list[Any]:
    if len(items) > most:
        raise ValueError(f"has {len(items)} items, and the most is {most}.")
    return items


def _option(value: Any) -> Any:
    if isinstance(value, dict):
        raise ValueError("cannot be an object.")
    return _at_most(value, MAX_STOPS) if isinstance(value, list) else value


def _messages(value: Any) -> Any:
    return _at_most(value, MAX_MESSAGES) if isinstance(value, list) else value


def _prompts(value: Any) -> list[Any]:
    is_several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = value if is_several else [value]
    for prompt in _at_most(prompts, MAX_SEQUENCES):
        is_ids = isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt)
        if not (is_ids or isinstance(prompt, str)):
            raise ValueError(f"must be text, token ids or a list of either, not {reprlib.repr(value)}.")
    return prompts


def _is_passage(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and value.keys() == {"content"})


def _passages(value: Any) -> list[Any]:
    passages = _at_most(value if isinstance(value, list) and value else [value], MAX_SEQUENCES)
    if not all(map(_is_passage, passages)):
        raise ValueError(f'must be text, {{"content": parts}} or a list of those, not {reprlib.repr(value)}.')
    return passages


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Option = Annotated[Any, AfterValidator(_option)]
Messages = Annotated[Any, AfterValidator(_messages)]
Prompts = Annotated[Any, AfterValidator(_prompts)]
Passages = Annotated[Any, AfterValidator(_passages)]


class ModelBody(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "add_generation_prompt": (True,),
        "best_of": (1,),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"], []),
        "parallel_tool_calls": (True, False),
        "priority": (0,),
        "stream": (False,),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        **dict.fromkeys(("audio", "moderation", "reasoning_effort", "web_search_options"), ()),
        **dict.fromkeys(("chat_template", "dimensions", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("guided_json", "guided_choice", "guided_regex", "bad_words"), ()),
    }
    HINTS: ClassVar[Mapping[str, str]] = {
        "chat_template": "Set it at start-up, with --chat-template.",
        "functions": "Use tools.",
        "prompt_logprobs": "Use echo with logprobs, in a completion.",
        "guided_json": "Use response_format.",
        **dict.fromkeys(("guided_choice", "guided_regex"), "Use structured_outputs."),
    }

    model: str | None = None
    adapter: dict | None = None  # a mix
    add_special_tokens: bool | None = None
    cache_salt: str | None = None


class ConversationBody(ModelBody):
    messages: Messages = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict | None = None
    reasoning_effort: Effort | None = None
    mm_processor_kwargs: dict | None = None
    tools: list | None = None


class SamplingFields(Body):
    """These have the same name and meaning in SamplingParams. Those after `logit_bias` are vLLM's."""

    temperature: Option = 1.0
    top_p: Option = None
    n: Option = None
    stop: Option = None
    presence_penalty: Option = None
    frequency_penalty: Option = None
    seed: Option = None
    logit_bias: dict | None = None
    top_k: Option = None
    min_p: Option = None
    min_tokens: Option = None
    repetition_penalty: Option = None
    stop_token_ids: Option = None
    ignore_eos: Option = None
    skip_special_tokens: Option = None
    allowed_token_ids: list | None = None
    logprobs_mode: Option = None


class NamedSchema(Body):
    schema_: dict = Field(default={"type": "object"}, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"), ()),
        "disable_additional_properties": (False,),
    }

    json_: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list | None = None
    disable_any_whitespace: bool = False


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # padding, which no client reads


class PredictionPart(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | list[PredictionPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class TextBody(ModelBody, SamplingFields):
    max_tokens: int | None = None
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    prediction: Prediction | None = None


class ChatBody(TextBody, ConversationBody):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    parse_reasoning: bool | None = None
    drop_first_space: bool = False


class CompletionBody(TextBody):
    prompt: Prompts
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None


class InputBody(ConversationBody):
    input: Any = None  # `Input`, unless there are messages: the openai client then sends an empty one.


class Input(Body):
    input: Prompts


class EmbeddingBody(InputBody):
    pooling: Literal["last", "mean", "tokens"] | None = None
    normalize: bool = True
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] = "float"


class ClassifyBody(InputBody):
    use_activation: bool = True


class PairsBody(ModelBody):
    use_activation: bool = True
    mm_processor_kwargs: dict | None = None


class ScoreBody(PairsBody):
    queries: Passages = None
    documents: Passages = None
    text_1: Passages = None
    text_2: Passages = None


class RerankBody(PairsBody):
    query: Passages
    documents: Passages
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
