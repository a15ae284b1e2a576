"""OpenAI's bodies, without an engine. tests/server runs them through one, with OpenAI's own client."""

import base64
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmm import AdapterError, InputError, JaxmmError, Result, SamplingParams
from jaxmm.openai_api import URLS, bodies, error_body, parse_body
from jaxmm.request import Pooling
from tests.support.small_tokenizers import KINDS, make_tokenizer

CHAT, COMPLETIONS, EMBEDDINGS, CLASSIFY, SCORE, RERANK = (*URLS[:5], "/v1/rerank")
HELLO = [{"role": "user", "content": "Hello"}]
SMALLEST = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    EMBEDDINGS: {"input": "Hello"},
    CLASSIFY: {"input": "Hello"},
    SCORE: {"queries": "a", "documents": "b"},
    RERANK: {"query": "a", "documents": ["b"]},
}


def parse(url, **fields):
    return parse_body(url, SMALLEST[url] | fields, base_names=["./model/"])


def result(**fields):
    return Result(**fields, samples=[Result(**fields)])


def test_defaults_are_openais():
    assert parse(CHAT).tasks[0][1] == SamplingParams(temperature=1)
    ((request, params),) = parse(COMPLETIONS, seed=None, stop=None).tasks
    assert (request.prompt, request.raw, params) == (
        "Hello",
        True,
        SamplingParams(temperature=1, max_tokens=16),
    )
    assert parse(EMBEDDINGS).tasks[0][1] == Pooling(raw=True)


def test_model_names_the_base_an_adapter_or_the_default():
    adapters = [parse(CHAT, model=name).tasks[0][0].adapter for name in ("./model/", "shop", None)]
    assert adapters == ["base", "shop", None]


def test_sampling_fields_arrive():
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "seed": 7, "n": 2, "stop": ["x"]}
    shared |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2, "min_tokens": 1}
    shared |= {"stop_token_ids": [3], "ignore_eos": True, "skip_special_tokens": False}
    chat = parse(CHAT, **shared, max_tokens=9, max_completion_tokens=5, logprobs=True, top_logprobs=4)
    completion = parse(COMPLETIONS, **shared, max_tokens=5, logprobs=4, best_of=2)
    assert chat.tasks[0][1] == completion.tasks[0][1] == SamplingParams(**shared, max_tokens=5, logprobs=4)


def test_response_format_becomes_a_schema():
    schema = {"type": "array"}
    for form, expected in [
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"name": "x", "description": "y"}}, {"type": "object"}),
        ({"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}, schema),
    ]:
        assert parse(CHAT, response_format=form).tasks[0][1] == SamplingParams(
            temperature=1, json_schema=expected
        )


@pytest.mark.parametrize(
    ("prompt", "expected"), [([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2, 3]], [[1], [2, 3]])]
)
def test_prompts_and_inputs_come_alone_or_in_lists(prompt, expected):
    for call in (parse(COMPLETIONS, prompt=prompt), parse(EMBEDDINGS, input=prompt)):
        assert [request.prompt for request, _ in call.tasks] == expected


def test_images_leave_the_messages():
    parts = [
        {"type": "image_url", "image_url": {"url": "a.png", "detail": "auto"}},
        {"type": "image", "path": "b"},
    ]
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": parts}]
    for call in (parse(CHAT, messages=messages), parse(EMBEDDINGS, input="", messages=messages)):
        ((request, _),) = call.tasks
        assert request.images == ["a.png", "b"]
        assert request.messages == [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": [{"type": "image"}] * 2},
        ]


def test_the_fields_that_shape_a_prompt_arrive():
    given = {"continue_final_message": True, "add_generation_prompt": False, "add_special_tokens": True}
    given["chat_template_kwargs"] = {"date": "today"}
    for call in (parse(CHAT, **given), parse(EMBEDDINGS, input="", messages=HELLO, **given)):
        assert {name: getattr(call.tasks[0][0], name) for name in given} == given
    for url in (COMPLETIONS, EMBEDDINGS):
        assert parse(url, add_special_tokens=False).tasks[0][0].add_special_tokens is False


def test_reasoning_effort_is_a_variable_of_the_template():
    for effort, own, expected in [
        ("none", None, {"enable_thinking": False}),
        ("none", {"enable_thinking": True}, {"enable_thinking": True}),
        ("low", {"a": 1}, {"reasoning_effort": "low", "a": 1}),
    ]:
        ((request, _),) = parse(CHAT, reasoning_effort=effort, chat_template_kwargs=own).tasks
        assert request.chat_template_kwargs == expected


def test_every_field_of_openais_client_is_known():
    types = pytest.importorskip("openai.types")
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat

    kinds = (Chat, types.completion_create_params.CompletionCreateParamsBase, types.EmbeddingCreateParams)
    for url, kind in zip(URLS[:3], kinds, strict=True):
        for name in kind.__annotations__:
            try:
                parse(url, **{name: 1})
            except InputError as error:
                assert "not a known field" not in str(error)


def test_fields_that_ask_for_nothing_pass():
    harmless = {
        "user": "me",
        "store": False,
        "tools": [],
        "logit_bias": {},
        "tool_choice": "none",
        "audio": None,
        "verbosity": "medium",
        "stop": "",
        "stream_options": {"include_obfuscation": False},
    }
    assert parse(CHAT, **harmless).tasks[0][1] == parse(CHAT).tasks[0][1]


@pytest.mark.parametrize(
    ("url", "fields", "message"),
    [
        (COMPLETIONS, {"tools": [{"type": "function"}]}, "tools is not supported"),
        (EMBEDDINGS, {"logit_bias": {"5": 100}}, "logit_bias is not supported"),
        (COMPLETIONS, {"add_generation_prompt": False}, "add_generation_prompt is not supported"),
        (CHAT, {"guided_json": {}}, "guided_json is not supported here. Use response_format"),
        (CHAT, {"temprature": 0}, "temprature is not a known field. Is it temperature"),
        (CHAT, {"messages": None}, "messages is required"),
        (CHAT, {"maxTokens": 1}, "Is it max_tokens"),
        (CHAT, {"bad_words": ["a"]}, r"bad_words is not supported here\.$"),
        *((CHAT, {name: 1}, r"known field\.$") for name in ("top_a", "bad_token_ids", "min_new_tokens")),
        (CHAT, {"stream_options": {"usage": True}}, "stream_options.usage is not a known"),
        (CHAT, {"reasoning_effort": "off"}, "reasoning_effort must be one of"),
        (CHAT, {"top_p": False}, "top_p must be"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs .* needs logprobs"),
        (CHAT, {"logprobs": 2}, "logprobs must be true or false"),
        (CHAT, {"stream": "yes"}, "stream must be true or false"),
        (CHAT, {"n": 129}, "n must be at most 128"),
        (CHAT, {"stop": ["x"] * 257}, "stop has 257 items"),
        (CHAT, {"stop": {"x": 1}}, "stop cannot be an object"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type must be one of"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema is not"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}},
            "json_schema.type is not a known",
        ),
        (COMPLETIONS, {"suffix": "end"}, "suffix is not supported"),
        (COMPLETIONS, {"best_of": 3}, "best_of is not supported"),
        (COMPLETIONS, {"add_special_tokens": 0}, "add_special_tokens must be true or false"),
        (COMPLETIONS, {"echo": True, "stream": True}, "echo is not supported with stream"),
        (CHAT, {"max_tokens": 0}, "max_tokens must be"),
        (COMPLETIONS, {"prompt": []}, "prompt must be text"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt must be text"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "at most 2048"),
        (EMBEDDINGS, {"dimensions": 0}, "dimensions must be 1 or more"),
        (EMBEDDINGS, {"continue_final_message": True}, "continue_final_message is not supported"),
        (CHAT, {"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar is not supported"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one of choices and regex"),
        (CHAT, {"structured_outputs": {"json": {}, "json_object": True}}, "a second schema"),
        (SCORE, {"queries": ["a", "b"]}, "one query, or one for each document"),
        (SCORE, {"text_2": "c"}, "documents cannot be given beside text_2"),
        (RERANK, {"documents": []}, "documents must be text"),
        (EMBEDDINGS, {"stream": True}, "stream is not supported"),
        (EMBEDDINGS, {"messages": HELLO}, "input cannot be given beside messages"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(url, fields, message):
    with pytest.raises(InputError, match=message):
        parse(url, **fields)


@pytest.mark.parametrize(
    ("url", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"model": 1}, "model"),
        (CHAT, {"max_tokens": 1.0}, "max_tokens"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"temperature": -1}, None),
        (CHAT, {"temperature": {}}, "temperature"),
        (CHAT, {"x" * 200: 1}, "x" * 100),
        (CHAT, {"stream_options": []}, "stream_options"),
        (CHAT, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"response_format": {"json_schema": {"schema": 1}}}, "response_format.json_schema.schema"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt"),
        (EMBEDDINGS, {"input": None}, "input"),
        (EMBEDDINGS, {"pooling": "max"}, "pooling"),
    ],
)
def test_an_error_gives_its_field(url, fields, param):
    with pytest.raises(InputError) as caught:
        parse(url, **fields)
    status, body = error_body(caught.value)
    assert (status, body["error"]["param"]) == (400, param)


NAMES = st.sampled_from(
    [
        *bodies.ChatBody.model_fields,
        *bodies.EmbeddingBody.model_fields,
        *bodies.RerankBody.model_fields,
        "queries",
        "json",
        "choice",
        "\ud800",
        *("model", "messages", "prompt", "input", "logprobs", "top_logprobs", "max_tokens", "echo", "stream"),
        *("stream_options", "response_format", "type", "json_schema", "role", "content", "pooling", "tools"),
    ]
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "json_schema", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


PLAIN_MODEL = SimpleNamespace(head=None, builder=SimpleNamespace(puts_space_before_answers=False))


@given(st.sampled_from(list(SMALLEST)), NAMES, JSON)
def test_any_json_gives_a_call_or_a_400(url, name, value):
    try:
        (call := parse(url, **{name: value})).fit(PLAIN_MODEL)
        assert call.tasks
    except InputError as error:
        assert error_body(error)[0] == 400


def test_errors_have_openais_form_and_keep_internal_words_out():
    errors = [InputError("x" * 10**6), AdapterError("bad"), JaxmmError("overflow"), KeyError("/secret")]
    statuses, bodies = zip(*map(error_body, errors), strict=True)
    assert statuses == (400, 400, 500, 500)
    assert bodies[2] == {
        "error": {"message": "overflow", "type": "server_error", "param": None, "code": None}
    }
    assert len(bodies[0]["error"]["message"]) < 1100
    assert "secret" not in json.dumps(bodies[3])


def test_base64_embeddings_are_little_endian_float32():
    results = [result(embedding=np.array([1, -2], np.float32), prompt_token_ids=[1, 2, 3], adapter="shop")]
    body = parse(EMBEDDINGS, encoding_format="base64").response(results, None)
    assert base64.b64decode(body["data"][0]["embedding"]).hex() == "0000803f000000c0"
    assert (body["model"], body["usage"]) == ("shop", {"prompt_tokens": 3, "total_tokens": 3})


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_bytes_and_offsets_spell_the_text(kind):
    tokenizer, prompt = make_tokenizer(kind), "Hello world,"
    text = " the café is here" + ("" if kind == "unigram" else " 猫 ok")
    prompt_ids = tokenizer.encode(prompt).ids
    ids = tokenizer.encode(prompt + text).ids[len(prompt_ids) :]
    answer = result(
        text=text,
        token_ids=ids,
        logprobs=[-1.0] * len(ids),
        top_logprobs=[{token: -1.0, 0: -np.inf} for token in ids],
        prompt_token_ids=prompt_ids,
        prompt_logprobs=[None] + [-2.0] * (len(prompt_ids) - 1),
        top_prompt_logprobs=[None] + [{}] * (len(prompt_ids) - 1),
    )
    content = parse(CHAT, logprobs=True).response([answer], tokenizer)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content) == text.encode()
    assert [top["logprob"] for top in content[0]["top_logprobs"]] == [-1, -9999]

    (choice,) = parse(COMPLETIONS, prompt=prompt, echo=True, logprobs=2).response([answer], tokenizer)[
        "choices"
    ]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"] == prompt + text
    assert choice["logprobs"]["token_logprobs"] == answer.prompt_logprobs + answer.logprobs
    assert offsets[len(prompt_ids)] == len(prompt)
    # The first two may be a BOS, and a word with a space that the tokenizer added.
    for token, offset in zip(tokens[2:], offsets[2:], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_batch_files_need_neither_the_servers_packages_nor_jax():
    program = "import sys, jaxmm.openai_api; print(*{'fastapi', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
