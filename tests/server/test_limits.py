"""A server with default limits and no key, under small requests that inflate and under a fuzzer's."""

import base64
import io
import json
import struct
import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxmm.openai_api.parsing import _ROUTES
from scripts.benchmarks.server import CHAT, COMPLETIONS, EMBEDDINGS, Server, as_flags, data_url
from scripts.random_models import write_idefics3
from scripts.random_models.idefics3 import IDEFICS3_TEMPLATE
from tests.server.test_guards import HELLO, assert_refused
from tests.support.capped import capped
from tests.support.engines import SMALL, picture
from tests.support.schemas import chain, deeply

tokenizer_routes = pytest.importorskip("jaxmm.server.tokens")
pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def keyless(openai, tmp_path_factory):
    pytest.importorskip("av")
    folder = tmp_path_factory.mktemp("keyless")
    model = write_idefics3(folder / "model", model_type="smolvlm")
    template = IDEFICS3_TEMPLATE + "{{ '<tool_call>\"arguments\":' if tools }}"
    flags = ["--chat-template", template, "--allowed-hosts", "GPU-box.example", "--max-decode-seconds", 1]
    with closing(Server(model, *flags, *as_flags({}, SMALL))) as server:
        for body in (HELLO, HELLO | {"structured_outputs": {"regex": "a+"}}):
            assert server.call(COMPLETIONS, body)[0] == 200
        yield server
        server.wait_until_idle()
    assert "Traceback" not in "".join(server.log)


@contextmanager
def beside_a_stream(server):
    """Streams and `/health` must go on throughout, and a stream's answer must not change."""
    body = {"prompt": "Hello", "max_tokens": 30, "temperature": 0, "stream": True}
    body["structured_outputs"] = {"regex": "[a-z]{200}"}

    def observe():
        status, events = server.call(COMPLETIONS, body)
        return status, "".join(x["choices"][0]["text"] for x in events), server.call("/health")[0]

    expected, seen, done = observe(), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            seen.append(None)  # until it is answered
            seen[-1] = observe()

    watcher = threading.Thread(target=watch, daemon=True)
    with capped(server.process.pid, seconds=300):
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
    assert expected[::2] == (200, 200) and {*seen, observe()} == {expected}


def chat(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts) or "Hello"}], "max_tokens": 3, **fields}


def media(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def gif(width, height, frames):
    frame = b"!\xf9\4\4\2\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0"
    return (
        b"GIF89a" + struct.pack("<HH", width, height) + b"\x80\0\0\0\0\0\xff\xff\xff" + frame * frames + b";"
    )


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def endless_jpeg():
    """A decoder goes over all of a progressive image for each scan, however often the last is repeated."""
    data = encoded(Image.new("L", (6000, 6000)), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 3000 + data[-2:]


def schema(value):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": value}})


def tool(parameters, **fields):
    return chat(tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}], **fields)


INFLATING = {
    "a chain of references": (CHAT, lambda: schema(chain(3000)), "different $ref"),
    "the same in a tool": (CHAT, lambda: tool(chain(3000)), "different $ref"),
    "a deep chain": (CHAT, lambda: schema(chain(900, deeply)), "crashes its library"),
    "the same in a forced tool": (
        CHAT,
        lambda: tool(chain(900, deeply), tool_choice="required"),
        "crashes its library",
    ),
    "a long schema": (CHAT, lambda: schema({"description": "a" * 10**6}), "1,000,000"),
    "a large GIF": (CHAT, lambda: chat(media("video", gif(8192, 4352, 10_000))), "pixels in all"),
    "a long GIF": (CHAT, lambda: chat(media("video", gif(1280, 1280, 300_000))), "pixels in all"),
    "a GIF to count": (
        "/tokenize",
        lambda: {"messages": chat(media("video", gif(8192, 4352, 10_000)))["messages"]},
        "pixels in all",
    ),
    "a JPEG of many scans": (CHAT, lambda: chat(media("image", endless_jpeg())), "--max-decode-seconds"),
    "three tokens a character": (
        "/tokenize",
        lambda: {"prompt": "\U0001f9a6" * 1_999_000},
        "2,000,000 tokens",
    ),
    "a long prompt": (EMBEDDINGS, lambda: {"input": " " * 30_000_000}, "max_model_len"),
    "many lists": (COMPLETIONS, lambda: b'{"prompt": [' + b"[]," * 10**7 + b"[]]}", "brackets"),
    "many messages": (CHAT, lambda: {"messages": [{"role": "user", "content": ""}] * 50_000}, "2048"),
    "many values": (CHAT, lambda: chat(chat_template_kwargs={"a": [0] * 5 * 10**6}), "300,000 values"),
    "long stop strings": (CHAT, lambda: chat(stop=["a" * 10**5] * 256), "1,000"),
    "a vector for each token": (
        EMBEDDINGS,
        lambda: {"input": [[60] * 250] * 2048, "pooling": "tokens"},
        "10,000,000 numbers",
    ),
}


@pytest.mark.parametrize("name", INFLATING)
def test_an_input_that_inflates_is_refused(keyless, name):
    url, make_body, words = INFLATING[name]
    body = make_body()
    with beside_a_stream(keyless):
        reply = keyless.call(url, body)
    assert_refused(reply, 413 if words == "brackets" else 400, words)


def test_the_longest_text_is_counted(keyless):
    with beside_a_stream(keyless):
        status, reply = keyless.call("/tokenize", {"prompt": "~" * 2_000_000, "add_special_tokens": False})
    assert (status, reply["count"]) == (200, 2_000_000)


def test_costly_patterns_do_not_add_up(keyless):
    with beside_a_stream(keyless):
        for count in range(1000, 1008):
            pattern = {"regex": f"(a{{1000}}){{{count}}}"}
            assert keyless.call(
                COMPLETIONS, {"prompt": "Hi\n", "structured_outputs": pattern, "max_tokens": 2}
            )[0] in (
                200,
                400,
            )


def test_a_clip_is_decoded_apart_as_it_is_in_python(keyless, tmp_path):
    from jaxmm.inputs.media.clips import IsolatedVideoFile, VideoFile
    from jaxmm.inputs.media.isolated import DecodingAllowance
    from jaxmm.inputs.media.policy import ImagePolicy
    from tests.support.video_reference import moving, write_clip

    write_clip(path := tmp_path / "a.mp4", moving(12), rotation=90)
    with path.open("rb") as file:
        clips = (
            VideoFile(file, ImagePolicy()),
            IsolatedVideoFile(file, ImagePolicy(allowance=DecodingAllowance(9))),
        )
        np.testing.assert_array_equal(*(list(clip.frames(np.array([0, 7, 11]))) for clip in clips))
    small = {"num_frames": 2, "size": {"longest_edge": 32}}
    status, reply = keyless.call(CHAT, chat(media("video", path.read_bytes()), mm_processor_kwargs=small))
    assert status == 200, reply


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Host": host}, 200) for host in ("localhost:1", "LOCALHOST.", "[::1]:80", "gpu-box.example:9")),
        *(({"Host": host}, 403) for host in ("other.example:8000", "localhost.other.example", "[", "")),
        ({"Host": "localhost:80", "Origin": "http://localhost:80"}, 200),
        ({"Origin": "https://gpu-box.example"}, 200),
        *(({"Origin": origin}, 403) for origin in ("http://other.example", "null", "http://127.0.0.1:1")),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "script"}, 403),
    ],
    ids=str,
)
def test_only_its_own_names_and_pages_are_answered(keyless, headers, status):
    assert (
        keyless.call("/v1/models", **headers)[0] == keyless.call(COMPLETIONS, HELLO, **headers)[0] == status
    )
    assert keyless.call("/health", **headers)[0] == 200
    with keyless.send("/", **headers) as playground:
        assert playground.getresponse().status == status


def test_a_server_with_a_key_answers_to_any_name(server):
    assert server.call(COMPLETIONS, HELLO, Host="other.example")[0] == 200


def test_each_key_and_salt_has_caches_of_its_own(server):
    content = [{"type": "image_url", "image_url": {"url": data_url(picture(91))}}]
    body = chat(*content, {"type": "text", "text": "What is in this picture? " * 3})

    def cached(key, **fields):
        before = server.metrics()["images_encoded_total"]
        _, reply = server.call(CHAT, body | fields, Authorization=f"Bearer {key}")
        is_encoded = server.metrics()["images_encoded_total"] > before
        is_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert is_encoded != is_cached
        return is_cached

    assert [cached(key) for key in ("secret", "second", "secret", "second")] == [False, False, True, True]
    assert [cached(key, cache_salt="a") for key in ("secret", "second", "secret")] == [False, False, True]
    assert_refused(server.call(CHAT, body | {"cache_salt": 1}), 400, "cache_salt")


BODIES = {url: kind for url, (kind, _) in _ROUTES.items()} | {
    "/tokenize": tokenizer_routes.TokenizeBody,
    "/detokenize": tokenizer_routes.DetokenizeBody,
}
VALID = {
    "messages": chat()["messages"],
    **dict.fromkeys(("prompt", "query", "queries", "documents", "input"), "Hello"),
    "tokens": [60],
    "max_tokens": 3,
    "max_output_tokens": 3,
}
WORDS = [
    *(
        "type",
        "role",
        "content",
        "text",
        "user",
        "assistant",
        "tool",
        "function",
        "name",
        "parameters",
        "url",
    ),
    *(
        "image_url",
        "video_url",
        "json_schema",
        "schema",
        "json",
        "regex",
        "choice",
        "$ref",
        "#",
        "properties",
    ),
    *("required", "auto", "object", "string", "enum", "size", "longest_edge", "fps", "tool_calls", "<image>"),
    *("<|im_end|>", "\ud800", "\0", "", "(a*)*", "data:,", "base", "tokens"),
]
TEXTS = st.sampled_from(WORDS) | st.text(max_size=8)
SCALARS = (
    TEXTS | st.integers(-2, 4) | st.sampled_from([None, True, False, 2**31, -(2**63), 10**30]) | st.floats()
)
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(TEXTS, x, max_size=3), max_leaves=8
)
PARTS = st.dictionaries(st.sampled_from(["type", "text", "image_url", "video_url"]), VALUES, max_size=2)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": TEXTS, "content": TEXTS | st.lists(PARTS, max_size=2)}, optional={"tool_calls": VALUES}
    ),
    max_size=3,
)


@st.composite
def calls(draw):
    """A valid body with a few fields changed, since most others would be refused at their first."""
    url = draw(st.sampled_from([CHAT, CHAT, COMPLETIONS, *BODIES]))
    names = list(BODIES[url].model_fields)
    body = {name: VALID[name] for name in names if name in VALID}
    if len(inputs := [name for name in ("prompt", "input", "messages") if name in body]) > 1:
        del body[draw(st.sampled_from(inputs))]
    for name in draw(st.lists(st.sampled_from(names), max_size=3)):
        body[name] = draw(MESSAGES if name == "messages" else SCALARS | VALUES)
    if url == CHAT and draw(st.booleans()):
        body |= draw(st.sampled_from([schema, tool]))(draw(st.dictionaries(TEXTS, VALUES, max_size=3)))
    return url, body


@pytest.mark.parametrize("count", [400, pytest.param(6000, marks=pytest.mark.thorough)])
def test_no_body_is_the_servers_fault(keyless, count):
    statuses = set()

    @settings(max_examples=count)
    @given(calls())
    def call(case):
        url, body = case
        status, reply = keyless.call(url, json.dumps(body).encode())
        statuses.add(status)
        assert status == 200 or (status in (400, 404) and reply["error"]["message"]), reply
        if isinstance(reply, list):  # A stream's status is sent before any fault.
            assert all(event.get("error", {}).get("type") != "server_error" for event in reply), reply

    with beside_a_stream(keyless):
        call()
    assert statuses >= {200, 400}
