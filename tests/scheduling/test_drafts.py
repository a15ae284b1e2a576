"""Drafts save steps, and never change an answer. Each test compares with an engine that has none."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import jaxmm
from jaxmm import InputError, Request, SamplingParams
from jaxmm.scheduling.drafts.costs import StepCosts
from scripts.random_models import write_adapter
from tests.support.engines import (
    GREEDY,
    assert_adapted,
    assert_idle,
    assert_same,
    copy_folder,
    edit_json,
    picture,
    small_engine,
    tokens,
)
from tests.support.families import FAMILIES
from tests.support.rich_adapters import write_adapters
from tests.support.runs import read_lines, run_jaxmm, write_lines

pytestmark = pytest.mark.once

LONG = replace(GREEDY, max_tokens=45)
SAMPLERS = [
    replace(LONG, logprobs=0),
    replace(
        LONG, temperature=0.9, top_p=0.8, top_k=50, min_p=0.05, seed=1, logprobs_mode="processed_logprobs"
    ),
    replace(LONG, allowed_token_ids=range(50, 54), frequency_penalty=0.4, logprobs_mode="processed_logprobs"),
    replace(LONG, temperature=1.2, seed=2, n=2, repetition_penalty=1.3, presence_penalty=0.5),
    replace(LONG, min_tokens=19, stop_token_ids=range(0, 384, 7), logit_bias={60: 3, 61: -100}),
    replace(LONG, min_tokens=10, stop=["a", "e "], prompt_logprobs=1),
]
# Between them: plain, latent and sliding attention, recurrent layers, experts, and positions on three axes.
IN_CI = {"llama", "minicpm3", "qwen2_vl", "qwen3_5_moe_text", "gemma3"}
# Five sequences never fill their pools: every layer slides, or the pool is sized for a long image.
ROOMY = {"mistral", "molmo", "molmo_o"}


@pytest.fixture(scope="module")
def plain(tiny_llama, llama_adapters):
    with small_engine(tiny_llama, adapters=llama_adapters, num_speculative_tokens=0) as engine:
        yield engine


@pytest.fixture
def drafting(tiny_llama, llama_adapters):
    with small_engine(tiny_llama, adapters=llama_adapters, num_speculative_tokens=6) as engine:
        yield engine


def answers(results):
    """All that a caller sees of them."""
    samples = [sample for result in results for sample in result.samples]
    fields = (
        "token_ids",
        "text",
        "finish_reason",
        "logprobs",
        "top_logprobs",
        "prompt_logprobs",
        "tool_calls",
    )
    return [[getattr(sample, name) for name in fields] for sample in samples]


def edited(answer, rng):
    """With a token changed, dropped or added here and there."""
    choices = (([token], [int(rng.integers(50, 256))], [], [token, 55]) for token in answer)
    return [token for options in choices for token in options[rng.choice(4, p=[0.85, 0.05, 0.05, 0.05])]]


def follow_up(engine, result):
    """A prompt that holds the answer, up to any token that stands for an image's features."""
    request = Request(result.prompt_token_ids + result.token_ids, adapter=result.adapter)
    try:
        engine.service.registry.base.builder.build(request)
    except InputError:
        return follow_up(engine, replace(result, token_ids=result.token_ids[:-1]))
    return request


def counts_of(engine, *arguments):
    before = engine.stats()
    results = engine.generate(*arguments)
    names = ("steps", "draft_tokens", "accepted_draft_tokens")
    return results, [engine.stats()[name] - before[name] for name in names]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.thorough] * (name not in IN_CI)) for name in FAMILIES]
)
def test_the_same_bits_under_pre_emption_cache_hits_and_aborts(family, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmm.runtime.shapes.buckets", lambda largest, on_cpu: [largest])
    model = FAMILIES[family].write(tmp_path / "model")
    adapters, has_tower = write_adapters(model, tmp_path)
    rng, names = np.random.default_rng(0), [None, *adapters]
    start = rng.integers(50, 256, 70).tolist()
    requests = [
        Request(
            start[:length] + rng.integers(50, 256, 3).tolist(), adapter=names[n % 3], params=SAMPLERS[n % 6]
        )
        for n, length in enumerate([70, 70, 12, 45, 37, 20, 0, 66, 29, 50, 64, 13])
    ]
    requests += [Request("Describe", images=[picture(0, 20, 40)], adapter=names[1], params=LONG)] * has_tower
    options = {"adapters": adapters, "max_num_batched_tokens": 24, "max_model_len": None, "max_loras": 3}
    with small_engine(model, num_speculative_tokens=0, kv_cache_memory_bytes=2**23, **options) as engine:
        expected = engine.generate(requests)
        follow_ups = [follow_up(engine, result) for result in expected[:12]]
        expected_follow_ups = engine.generate(follow_ups, GREEDY)
        assert_adapted(engine, requests[:3:2], [expected[0], engine.generate(requests[2], GREEDY)[0]])
        longest = max(len(x.prompt_token_ids) for x in expected) + 60
        pool_bytes = (longest // 16 + 8) * engine.service.plan.page_bytes

    predicted = [
        replace(x, prediction=edited(y.token_ids, rng)) for x, y in zip(requests, expected, strict=True)
    ]
    options |= {"max_model_len": longest, "kv_cache_memory_bytes": pool_bytes}
    options["max_num_seqs"] = 14 if family in ROOMY else 5
    with small_engine(model, num_speculative_tokens=5, **options) as engine:
        with closing(engine.stream(predicted[0])) as aborted:
            next(aborted)
            assert answers(engine.generate(predicted[:4])) == answers(expected[:4])
        assert answers(engine.generate(predicted)) == answers(expected)
        for request, result in zip(predicted, expected, strict=True):
            assert answers(engine.generate(request)) == answers([result])
        # These read the pages that steps with drafts have written.
        assert answers(engine.generate(follow_ups[::-1], GREEDY)) == answers(expected_follow_ups[::-1])
        stats = engine.stats()
        assert_idle(engine)
    assert stats["preemptions"] and stats["cached_tokens"]
    assert 200 < stats["accepted_draft_tokens"] < stats["draft_tokens"] - 20


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_plain_xla_gives_the_same_tokens(family, tmp_path):
    model, rng = FAMILIES[family].write(tmp_path / "model"), np.random.default_rng(0)
    requests = [Request(tokens(n, 20), params=params) for n, params in enumerate(SAMPLERS[:3])]
    with small_engine(model, kernels="xla", num_speculative_tokens=0) as engine:
        expected = engine.generate(requests)
    predicted = [
        replace(x, prediction=edited(y.token_ids, rng)) for x, y in zip(requests, expected, strict=True)
    ]

    def run():
        with small_engine(model, kernels="xla") as engine:
            return [engine.generate(each)[0] for each in predicted], engine.stats()["accepted_draft_tokens"]

    results, accepted = run()
    assert_same(results, expected)
    assert accepted > 20 and run() == (results, accepted)  # No clock decides its steps, so nor its bits.


def test_by_default_a_right_prediction_takes_few_steps(tiny_llama, llama_adapters, plain, monkeypatch):
    monkeypatch.setattr(StepCosts, "record", lambda *_, **__: None)  # No clock may decide a test.
    request = Request(tokens(900, 9), adapter="all")
    expected, (plain_steps, *none) = counts_of(plain, request, LONG)
    with small_engine(tiny_llama, adapters=llama_adapters) as engine:
        predicted = replace(request, prediction=expected[0].token_ids)
        results, (steps, drafts, accepted) = counts_of(engine, predicted, LONG)
    assert answers(results) == answers(expected) and none == [0, 0]
    assert steps + accepted == plain_steps and accepted == drafts > 25
    assert (results[0].accepted_prediction_tokens, results[0].rejected_prediction_tokens) == (45, 0)


def test_a_prediction_is_found_again_after_an_edit(drafting, plain):
    [expected] = plain.generate(tokens(1, 9), LONG)
    answer = expected.token_ids
    prediction = answer[:10] + [7] * 30 + answer[14:]
    [result], (_, _, accepted) = counts_of(drafting, Request(tokens(1, 9), prediction=prediction), LONG)
    assert result.token_ids == answer and accepted > 28
    assert (result.accepted_prediction_tokens, result.rejected_prediction_tokens) == (41, 30)


def test_an_answer_that_repeats_itself_needs_no_prediction(drafting, plain):
    params = replace(LONG, allowed_token_ids=[60])
    results, (steps, _, _) = counts_of(drafting, tokens(2, 9), params)
    assert answers(results) == answers(plain.generate(tokens(2, 9), params)) and steps < 20


def test_earlier_answers_serve_only_their_own_adapter_and_salt(drafting, llama_adapters):
    def accepted(**options):
        return counts_of(drafting, Request(tokens(3, 9), **options), LONG)[1][2]

    first = accepted(adapter="all", cache_salt="a")
    assert accepted(adapter="all", cache_salt="b") == accepted(adapter="all") == first < 5
    assert accepted(adapter="all", cache_salt="a") > 30


@pytest.mark.parametrize("cut", range(2, 9))
def test_an_answer_ends_in_the_middle_of_a_draft(drafting, plain, cut):
    """The prompt's length puts a page's edge among the drafts."""
    prompt, whole = tokens(4, 11), replace(LONG, skip_special_tokens=False)
    [free] = plain.generate(prompt, whole)
    [start] = plain.generate(prompt, replace(whole, max_tokens=cut))
    endings = [{"max_tokens": cut}, {"stop_token_ids": [free.token_ids[cut]], "max_tokens": cut + 2}]
    endings += [{"stop": start.text[-3:]}, {"logit_bias": {free.token_ids[cut]: -100}}]
    for ending in endings:
        request = Request(prompt, prediction=free.token_ids, params=replace(whole, **ending))
        assert answers(drafting.generate(request)) == answers(plain.generate(request))


def test_drafts_stop_at_the_contexts_end(drafting, plain):
    [expected] = plain.generate(tokens(5, 251), LONG)
    request = Request(tokens(5, 251), prediction=expected.token_ids * 3)
    assert answers(drafting.generate(request, LONG)) == answers([expected]) and len(expected.token_ids) == 5


def test_each_row_has_its_own_adapters_head(tiny_llama, tmp_path):
    heads = {
        str(n): write_adapter(tmp_path / str(n), tiny_llama, targets="lm_head", seed=n) for n in range(2)
    }
    requests = [Request(tokens(6, 9), adapter=name) for name in ("0", None, "1")]
    with small_engine(tiny_llama, adapters=heads, num_speculative_tokens=3) as engine:
        expected = [engine.generate(replace(each, cache_salt="alone"), LONG)[0] for each in requests]
        predicted = [
            replace(x, prediction=y.token_ids[:n])
            for x, y, n in zip(requests, expected, (45, 9, 20), strict=True)
        ]
        results, (_, _, accepted) = counts_of(engine, predicted, LONG)
        assert_adapted(engine, requests, results)
    assert answers(results) == answers(expected) and accepted > 30


def test_a_grammar_binds_every_draft(drafting, plain):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 9, "maxItems": 9}
    rng = np.random.default_rng(0)
    for seed in range(4):
        params = SamplingParams(json_schema=schema, temperature=1, seed=seed, logprobs=2, max_tokens=150)
        request = Request(tokens(seed, 9), params=replace(params, logprobs_mode="processed_logprobs"))
        [expected] = plain.generate(request)
        results = drafting.generate(replace(request, prediction=edited(expected.token_ids, rng)))
        assert answers(results) == answers([expected]) and len(json.loads(expected.text)) == 9
    assert drafting.stats()["accepted_draft_tokens"] > 40


def test_banned_repeats_stay_banned(tiny_llama, tmp_path):
    model = copy_folder(tiny_llama, tmp_path / "model")
    edit_json(model / "generation_config.json", no_repeat_ngram_size=2)
    with small_engine(model, num_speculative_tokens=4) as engine:
        request = Request(tokens(0, 5), prediction=[50, 51] * 9)
        [result] = engine.generate(request, replace(GREEDY, max_tokens=9, allowed_token_ids=range(50, 56)))
    pairs = list(zip(result.token_ids, result.token_ids[1:], strict=False))
    assert len(set(pairs)) == len(pairs) == 8


def test_nothing_is_drafted_that_costs_more_than_it_saves(tiny_llama, plain, monkeypatch):
    record = StepCosts.record

    def as_if_rows_were_dear(costs, rows, seconds, *, has_drafts):
        record(costs, rows, rows**2, has_drafts=has_drafts)

    monkeypatch.setattr(StepCosts, "record", as_if_rows_were_dear)
    params = replace(LONG, max_tokens=200)
    request = Request(tokens(7, 9), prediction=plain.generate(tokens(7, 9), params)[0].token_ids)
    with small_engine(tiny_llama) as engine:
        engine.generate(tokens(8, 9), GREEDY)
        assert counts_of(engine, request, params)[1][1] > 0
        assert counts_of(engine, request, params)[1][1] == 0


@pytest.mark.parametrize(
    "prediction", [7, b"bytes", [1.5], [-1], [10**6], [True], "x" * 1_000_001], ids=range(7)
)
def test_a_bad_prediction_is_refused(plain, prediction):
    with pytest.raises(InputError, match="prediction"):
        plain.generate(Request("Hi", prediction=prediction), GREEDY)


def test_an_evaluation_reads_right_answers_off_the_loss(drafting, plain, tmp_path):
    """The references begin as the model's own answers do."""
    params = SamplingParams(max_tokens=12)
    questions = [f"Say {number}" for number in range(60)]
    own = plain.generate([Request(each, adapter="mlp") for each in questions], params)
    tokenizer = plain.service.registry.base.builder.tokenizer

    def starts_right(result):
        return tokenizer.encode(result.text, add_special_tokens=False).ids[:3] == result.token_ids[:3]

    rows = [{"prompt": x, "answer": y.text} for x, y in zip(questions, own, strict=True) if starts_right(y)]
    assert len(rows) > 3

    def run(engine, folder, params):
        before = engine.stats()["steps"]
        jaxmm.evaluate(engine, rows[:4], tmp_path / folder, adapters="mlp", params=params)
        return read_lines(tmp_path / folder / "answers.jsonl"), engine.stats()["steps"] - before

    for number, options in enumerate(
        [{}, {"repetition_penalty": 1.5}, {"temperature": 1}, {"max_tokens": 3}]
    ):
        found, _ = run(drafting, f"a{number}", replace(params, **options))
        assert found == run(plain, f"b{number}", replace(params, **options))[0]
    before = drafting.stats()["steps"]
    jaxmm.evaluate(drafting, rows[:4], adapters="mlp", metrics="loss")
    steps_of_the_loss = drafting.stats()["steps"] - before
    assert run(drafting, "c", replace(params, max_tokens=3))[1] <= steps_of_the_loss + 1


def test_a_batch_rows_prediction_is_used_and_comes_back(tiny_llama, tmp_path, monkeypatch):
    seen, prepare = [], jaxmm.engine.service.Service.prepare

    def spy(service, request, *arguments, **options):
        seen.append(request.prediction)
        return prepare(service, request, *arguments, **options)

    monkeypatch.setattr(jaxmm.engine.service.Service, "prepare", spy)
    rows = write_lines(tmp_path / "in.jsonl", [{"prompt": "Hi", "prediction": x} for x in ("A cat", 0.25)])
    assert (
        run_jaxmm("batch", tiny_llama, "-i", rows, "-o", tmp_path / "out.jsonl", "--max-tokens", 2).status
        == 0
    )
    assert [row["prediction"] for row in read_lines(tmp_path / "out.jsonl")] == ["A cat", 0.25]
    assert set(seen) == {"A cat", None}
