"""OpenAI's own client against a server process. The Python API is the reference."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxmm import Request, SamplingParams
from scripts.benchmarks.server import data_url
from tests.support.engines import copy_folder, edit_tensors, picture, tokens
from tests.support.scripted import labelled_turns

QUESTION = "What is in the picture?"
LOOK = [
    {
        "role": "user",
        "content": [
            {"type": "image_url", "image_url": {"url": data_url(picture(1))}},
            {"type": "text", "text": QUESTION},
        ],
    }
]
# OpenAI's client says this of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
PARAMS = SamplingParams(max_tokens=8, logprobs=3)


def valid(answer):
    """The client takes any JSON. Its models say what OpenAI's API may send."""
    return type(answer).model_validate(answer.to_dict())


def assert_close(values, expected):
    np.testing.assert_allclose(values, expected, atol=2e-4, rtol=0)


def test_models(client, server, tiny_vlm, adapters):
    cards = [valid(card) for card in client.models.list()]
    assert [card.id for card in cards] == ["tiny", "org/tiny", "all", "language", "tower"]
    assert [card.parent for card in cards] == [None, None, "tiny", "tiny", "tiny"]
    assert [card.root for card in cards] == [*map(str, [tiny_vlm, tiny_vlm, *adapters.values()])]
    assert client.models.retrieve("org/tiny").max_model_len == 256
    assert server.call("/v1/completions", {"prompt": "Hello", "max_tokens": 1})[1]["model"] == "tiny"


def test_a_chat_with_an_image_under_each_model(client, engine):
    seen = set()
    for model, adapter in [("org/tiny", "base"), ("all", "all"), ("tower", "tower")]:
        (expected,) = engine.generate(Request(QUESTION, images=[picture(1)], adapter=adapter), PARAMS)
        answer = valid(
            client.chat.completions.create(
                model=model, messages=LOOK, max_tokens=8, temperature=0, logprobs=True, top_logprobs=3
            )
        )
        (choice,) = answer.choices
        assert (answer.model, choice.message.content) == (model, expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert_close([entry.logprob for entry in choice.logprobs.content], expected.logprobs)
        assert_close(
            [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content],
            [list(top.values()) for top in expected.top_logprobs],
        )
        usage = (answer.usage.prompt_tokens, answer.usage.completion_tokens)
        assert usage == (len(expected.prompt_token_ids), len(expected.token_ids))
        seen.add(round(sum(expected.logprobs), 1))
    assert len(seen) == 3


def test_completions_number_each_prompts_samples_in_turn(client, engine):
    prompts = ["San Francisco is a", "Hello"]
    params = SamplingParams(temperature=1, max_tokens=16, n=2, seed=3)  # the first two are OpenAI's defaults
    results = engine.generate([Request(prompt, raw=True, adapter="language") for prompt in prompts], params)
    samples = [sample for result in results for sample in result.samples]
    answer = valid(client.completions.create(model="language", prompt=prompts, n=2, seed=3))
    assert [(choice.index, choice.text) for choice in answer.choices] == [*enumerate(s.text for s in samples)]
    assert len({sample.text for sample in samples}) == 4
    assert answer.usage.completion_tokens == sum(len(sample.token_ids) for sample in samples)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(client, engine, max_tokens):
    prompt = "San Francisco is a"
    (expected,) = engine.generate(Request(prompt, raw=True), replace(PARAMS, max_tokens=2, prompt_logprobs=1))
    answer = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    (choice,) = answer.choices
    assert choice.text == prompt + (expected.text if max_tokens else "")
    assert choice.logprobs.token_logprobs[0] is None
    assert_close(
        choice.logprobs.token_logprobs[1:], expected.prompt_logprobs[1:] + expected.logprobs[:max_tokens]
    )
    assert answer.usage.completion_tokens == max_tokens


def test_each_sample_echoes_its_own_prompt(client):
    options = {"model": "tiny", "echo": True, "logprobs": 2, "max_tokens": 2, "seed": 1}
    prompts = [tokens(1, 5), tokens(2, 9)]
    choices = client.completions.create(**options, prompt=prompts, n=2).choices
    for index, choice in enumerate(choices):
        (alone,) = client.completions.create(**options, prompt=prompts[index // 2]).choices
        assert choice.logprobs.tokens[:-2] == alone.logprobs.tokens[:-2]
        assert_close(choice.logprobs.token_logprobs[1:-2], alone.logprobs.token_logprobs[1:-2])
    assert len({choice.text for choice in choices}) == 4


def test_values_that_are_valid_for_openai(client):
    def answer(history=(), **options):
        messages = [*history, {"role": "user", "content": "Hello"}]
        return client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=6, **options
        ).choices

    greedy = answer(temperature=0)
    assert answer(top_p=0, reasoning_effort="none", tools=[], stop=[""], verbosity="medium") == greedy
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    assert answer([turns[0], turns[1] | {"tool_calls": []}], top_p=0) == answer(turns, temperature=0)
    (chunk,) = client.completions.create(model="tiny", prompt="Hello", max_tokens=0, stream=True)
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == ("", "length")


def test_usage_can_come_with_every_chunk(server):
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "logprobs": 0, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.call("/v1/completions", body)[1]
    counts = np.cumsum([len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks])
    assert [chunk["usage"]["total_tokens"] for chunk in [*chunks, last]] == [*(2 + counts), 5]


def test_a_streamed_chat_equals_the_unstreamed(client):
    options = {"model": "all", "messages": LOOK, "max_tokens": 20, "seed": 1, "n": 2, "logprobs": True}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        chunks = [valid(event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot  # as the client itself joins them
    assert len(chunks) > 10 and len({chunk.id for chunk in chunks}) == 1
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert [each.bytes for each in ours.logprobs.content] == [
            each.bytes for each in theirs.logprobs.content
        ]


def test_a_prediction_changes_only_the_usage(client):
    options = {
        "model": "all",
        "messages": LOOK,
        "max_tokens": 20,
        "seed": 1,
        "logit_bias": dict.fromkeys(range(70, 90), 100),
    }
    plain = client.chat.completions.create(**options)
    text = plain.choices[0].message.content
    for content in (text + "???", [{"type": "text", "text": each} for each in (text, "???")]):
        answer = valid(
            client.chat.completions.create(**options, prediction={"type": "content", "content": content})
        )
        details = answer.usage.completion_tokens_details
        assert answer.choices == plain.choices and answer.usage.completion_tokens == 20
        assert details.accepted_prediction_tokens > 10 and details.rejected_prediction_tokens >= 3
    assert plain.usage.completion_tokens_details is None


def test_a_streamed_completion_equals_the_unstreamed_up_to_a_stop_string(client):
    options = {
        "model": "tiny",
        "prompt": [tokens(1, 5), tokens(2, 20)],
        "seed": 1,
        "max_tokens": 30,
        "logprobs": 1,
    }
    text = client.completions.create(**options).choices[0].text
    options["stop"] = text[len(text) // 2 :][:6]
    whole = client.completions.create(**options).choices
    assert (whole[0].text, whole[0].finish_reason) == (text.partition(options["stop"])[0], "stop")
    pieces = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    for choice in whole:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [x for piece in own for x in getattr(piece.logprobs, name)] == getattr(
                choice.logprobs, name
            )


def test_response_format(client, openai):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {"name": "verdict", "schema": schema | {"additionalProperties": False}}
    options = {"model": "all", "messages": LOOK, "temperature": 0}
    answer = client.chat.completions.create(
        **options, response_format={"type": "json_schema", "json_schema": form}
    )
    assert json.loads(answer.choices[0].message.content) in ({"ok": True}, {"ok": False})
    answer = client.chat.completions.create(**options, response_format={"type": "json_object"}, max_tokens=3)
    assert answer.choices[0].message.content.startswith("{")
    with pytest.raises(openai.BadRequestError, match="nonsense"):
        form = {"name": "verdict", "schema": {"type": "nonsense"}}
        client.chat.completions.create(
            **options, response_format={"type": "json_schema", "json_schema": form}
        )


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(client, engine, form):
    texts = ["San Francisco is a", "Hello"]
    expected = engine.embed([Request(text, raw=True, adapter="language") for text in texts])
    answer = valid(client.embeddings.create(model="language", input=texts, **form))
    assert_close([each.embedding for each in answer.data], [each.embedding for each in expected])
    assert answer.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected)

    pooling = {"pooling": "mean", "normalize": False}
    (expected,) = engine.embed(Request(QUESTION, images=[picture(1)], adapter="all"), **pooling)
    answer = client.embeddings.create(model="all", input=[], extra_body={"messages": LOOK, **pooling}, **form)
    assert_close(answer.data[0].embedding, expected.embedding)


def test_adapters_are_loaded_replaced_and_unloaded(client, openai, adapters, tmp_path):
    def score(model):
        answer = client.completions.create(
            model=model, prompt="Hello", logprobs=0, temperature=0, max_tokens=3
        )
        return answer.choices[0].logprobs.token_logprobs

    def load(name, folder, **fields):
        body = {"lora_name": name, "lora_path": str(folder), **fields}
        return client.post("/load_lora_adapter", body=body, cast_to=object)

    name = 'new "one"/1'
    assert load(name, adapters["all"])["id"] in [card.id for card in client.models.list()]
    assert score(name) == pytest.approx(score("all"), abs=2e-4)
    for arguments, message in [
        ((name, adapters["language"]), "load_inplace"),
        (("tiny", adapters["language"]), "names the model"),
        (("other", tmp_path), "adapter_config.json"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            load(*arguments)
    load(name, adapters["language"], load_inplace=True)
    assert score(name) == pytest.approx(score("language"), abs=2e-4)
    assert score(name) != pytest.approx(score("all"), abs=2e-2)
    client.post("/unload_lora_adapter", body={"lora_name": name}, cast_to=object)
    with pytest.raises(openai.NotFoundError, match="does not exist") as caught:
        score(name)
    assert caught.value.code == "model_not_found"


def test_a_request_that_fails_in_the_engine_says_why_streamed_or_not(
    client, server, openai, adapters, tmp_path
):
    folder = copy_folder(adapters["language"], tmp_path / "huge")
    edit_tensors(folder / "adapter_model.safetensors", lambda old: {k: v * 1e30 for k, v in old.items()})
    assert server.call("/v1/load_lora_adapter", {"lora_name": "huge", "lora_path": str(folder)})[0] == 200
    with pytest.raises(openai.InternalServerError, match="not finite"):
        client.completions.create(model="huge", prompt="Hello")
    with pytest.raises(openai.APIError, match="not finite"):
        list(client.completions.create(model="huge", prompt="Hello", stream=True))
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "huge"})[0] == 200
    assert client.completions.create(model="tiny", prompt="Hello").choices[0].text


def test_metrics_count_requests_and_tokens(client, server):
    client.completions.create(model="tower", prompt="Hello")
    before = server.wait_until_idle()
    client.completions.create(
        model="tower", prompt=tokens(3, 7), max_tokens=5, extra_body={"ignore_eos": True}
    )
    after = server.wait_until_idle()
    growth = {
        'requests_total{route="/v1/completions",status="200"}': 1,
        'prompt_tokens_total{model="tower"}': 7,
        'generation_tokens_total{model="tower"}': 5,
        "time_to_first_token_seconds_count": 1,
        'request_seconds_count{route="/v1/completions"}': 1,
    }
    assert {name: after[name] - before[name] for name in growth} == growth
    assert after["kv_pages"] == 32


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " a a"),
        ({"drop_first_space": True}, "a a"),
        ({"drop_first_space": True, "add_generation_prompt": False}, " a a"),
    ],
)
def test_the_templates_first_space_is_dropped_if_asked(client, server, serving, fields, expected):
    template = json.dumps({"chat_template": labelled_turns(" ")})
    word = server.call("/tokenize", {"prompt": " a", "add_special_tokens": False})[1]["tokens"]
    chat = {"model": "new", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "n": 2}
    chat["extra_body"] = fields | {"allowed_token_ids": word}
    with serving(lambda folder: (folder / "chat_template.json").write_text(template)):
        whole = client.chat.completions.create(**chat)
        chunks = list(client.chat.completions.create(**chat, stream=True))
    streamed = ["", ""]
    for chunk in chunks:
        (choice,) = chunk.choices
        streamed[choice.index] += choice.delta.content
    assert [choice.message.content for choice in whole.choices] == streamed == [expected] * 2
