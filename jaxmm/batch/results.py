"""The engine's results become a line of output."""

import math
from typing import Any

from jaxmm.batch.fields import SCORE_FIELDS
from jaxmm.batch.options import DEEPEST_NESTING
from jaxmm.batch.rows import Row
from jaxmm.data.readers.text import parse_json
from jaxmm.errors import InputError
from jaxmm.openai_api.logprobs import FLOOR
from jaxmm.request import Result

JsonObject = dict[str, Any]


def result_fields(result: Result, has_schema: bool) -> JsonObject:
    prompt_tokens = len(result.prompt_token_ids)
    if pooled := _pooled_fields(result):
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
        return {**pooled, "adapter": result.adapter, "usage": usage}
    completion_tokens = sum(len(sample.token_ids) for sample in result.samples)
    content = {
        **_answer_fields(result, has_schema),
        "adapter": result.adapter,
        "finish_reason": result.finish_reason,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
        **score_fields(result),
    }
    if len(result.samples) > 1:
        content["samples"] = [
            {**_answer_fields(each, has_schema), "finish_reason": each.finish_reason, **score_fields(each)}
            for each in result.samples
        ]
    return content


def _pooled_fields(result: Result) -> JsonObject:
    content: JsonObject = {} if result.label is None else {"label": result.label}
    for name in ("embedding", "probs", "logits"):
        if (array := getattr(result, name)) is not None:
            # A float32's shortest text is half as long as that of the same value as a float64.
            content[name] = array.astype(str).astype(float).tolist()
    return content


def _answer_fields(result: Result, has_schema: bool) -> JsonObject:
    content: JsonObject = {"text": result.text}
    if has_schema:
        content["json"] = _parsed(result)
    if result.reasoning:
        content["reasoning"] = result.reasoning
    if result.tool_calls:
        content["tool_calls"] = result.tool_calls
    return content


def _parsed(result: Result) -> object:
    """None for an answer that was cut off, or whose numbers are too large to write again."""
    try:
        value = parse_json(result.text, DEEPEST_NESTING)
    except InputError:
        return None
    lacks_digits = result.finish_reason == "length" and result.text[-1].isdigit()
    return None if lacks_digits or finite(value) != value else value


def score_fields(result: Result) -> JsonObject:
    """The log-probabilities that were asked for, as JSON can hold them."""
    scores = {name: value for name in SCORE_FIELDS if (value := getattr(result, name)) is not None}
    return {"token_ids": result.token_ids, **finite(scores, FLOOR)} if scores else {}


def finite(value: Any, lowest: float | None = None) -> Any:
    """A copy with `lowest` for minus infinity, and None for the other numbers that JSON lacks."""
    if isinstance(value, dict):
        return {name: finite(item, lowest) for name, item in value.items()}
    if isinstance(value, list):
        return [finite(item, lowest) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return lowest if value < 0 else None
    return value


def openai_line(row: Row, status: int, body: JsonObject, error: JsonObject | None = None) -> JsonObject:
    name = row.digest()
    response = {"status_code": status, "request_id": f"req_{name}", "body": body}
    return {"id": f"batch_req_{name}", "custom_id": row.id, "response": response, "error": error}
