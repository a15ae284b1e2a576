"""The playground, driven in Chromium against the real server."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from scripts.benchmarks.server import CHAT, Server, as_flags, data_url
from tests.server.test_tools_and_heads import TOOLS
from tests.support.engines import SMALL, copy_folder, picture
from tests.support.scripted import HERMES, labelled_turns

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = [
    pytest.mark.reference,
    pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed."),
]

MARKUP = '"></script><img src=x onerror=alert(1)><b>'
QUOTES = "It's \"$HOME\" `id` \\n! é😀\nEND\n'''"
COMPILING_MS = 120_000
GIVE_FILE = """async ([kind, name, type, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: transfer, bubbles: true})
        : new ClipboardEvent(kind, {clipboardData: transfer, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def locked_page(browser, server):
    """Afterwards it checks that no script failed, the policy was kept, and no other host was called."""
    faults = []
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.url)
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, "secret")
    expect(locked_page.get_by_label("API key")).to_be_hidden()
    locked_page.get_by_label("Max tokens").fill("6")
    return locked_page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def choose(page, *names):
    for box in page.get_by_role("checkbox").all():
        box.uncheck()
    for name in names:
        page.get_by_role("checkbox", name=name, exact=True).check()


@contextmanager
def loaded_and_chosen(page, server, name, folder):
    assert server.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})[0] == 200
    try:
        press(page, "Refresh")
        expect(page.get_by_role("checkbox", name=name)).to_be_visible()
        choose(page, name)
        yield
    finally:
        server.call("/v1/unload_lora_adapter", {"lora_name": name})


def set_fields(page, **fields):
    page.get_by_label("More fields").fill(json.dumps(fields))


def send(page, text):
    """The bodies that the page sent, once all have been answered."""
    bodies = []

    def record(request):
        bodies.append(request.post_data_json)

    page.on("request", record)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#send")).to_be_enabled(timeout=COMPILING_MS)
    page.remove_listener("request", record)
    return bodies


def last_turn(page, selector):
    return page.locator("section").last.locator(selector)


def reply(server, messages, **fields):
    as_the_page = {"messages": messages, "max_tokens": 6, "temperature": 0, "drop_first_space": True}
    status, body = server.call(CHAT, as_the_page | fields)
    assert status == 200, body
    return body["choices"][0]["message"]


def user(content):
    return {"role": "user", "content": content}


def test_the_page_is_open_and_tells_nothing(server):
    with server.send("/", Authorization="") as connection:
        response = connection.getresponse()
        html = response.read().decode()
    assert response.status == 200 and "org/tiny" not in html and "secret" not in html
    policy = response.headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'"} <= set(policy)
    assert server.call("/", {}, Authorization="")[0] == 401


def test_it_asks_for_the_key(locked_page):
    page = locked_page
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    enter_key(page, "wröng😀")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    enter_key(page, "secret")
    expect(page.locator("#models label")).to_have_text(["base", "all", "language", "tower"])
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0 and "secret" not in page.url


def test_each_model_goes_on_from_its_own_answer(page, server):
    names = ["base", "all", "language"]
    page.get_by_label("System prompt").fill("Be brief.")
    send(page, "Hi")
    opening = [{"role": "system", "content": "Be brief."}, user("Hi")]
    texts = [reply(server, opening, model=name)["content"] for name in names]
    assert last_turn(page, ".content").all_text_contents() == texts and len(set(texts)) == 3
    assert len({column.bounding_box()["y"] for column in page.locator("article").all()}) == 1

    page.get_by_role("checkbox", name="tower").check()
    histories = {body["model"]: body["messages"] for body in send(page, "More")}
    for name, text in zip(names, texts, strict=True):
        assert histories[name] == [*opening, {"role": "assistant", "content": text}, user("More")]
    assert histories["tower"] == [opening[0], user("More")]
    expect(last_turn(page, "article").last).to_contain_text("Sees 0 of 1 earlier turns.")

    press(page, "New conversation")
    assert all(body["messages"] == opening for body in send(page, "Hi"))


@pytest.mark.parametrize(("gap", "shown"), [(" ", "a a"), ("", " a a")])
def test_a_space_that_the_template_has_is_not_sent_back(page, server, adapters, tmp_path, gap, shown):
    folder = copy_folder(adapters["language"], tmp_path / "spaced")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": labelled_turns(gap)}))
    with loaded_and_chosen(page, server, "new", folder):
        word = server.call("/tokenize", {"prompt": " a", "add_special_tokens": False})[1]["tokens"]
        set_fields(page, allowed_token_ids=word, max_tokens=2)
        send(page, "Hi")
        assert last_turn(page, ".content").text_content() == shown
        (body,) = send(page, "More")
    assert body["messages"][1] == {"role": "assistant", "content": shown}


def test_images_are_chosen_dropped_and_pasted(page, server, tmp_path):
    choose(page, "tower")
    files = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, file in enumerate(files):
        picture(seed).save(file)
    page.locator("#files").set_input_files(files[0])
    for count, (kind, file) in enumerate(zip(("drop", "paste"), files[1:], strict=True), start=2):
        page.evaluate(GIVE_FILE, [kind, file.name, "image/png", list(file.read_bytes())])
        expect(page.get_by_alt_text("Attached image")).to_have_count(count)
    page.evaluate(GIVE_FILE, ["drop", "notes.txt", "text/plain", [65]])
    expect(page.get_by_role("alert")).to_have_text("Not an image: notes.txt.")

    send(page, "What?")  # The server takes two at most. The message is kept for another try.
    expect(page.get_by_role("alert")).to_contain_text("max_images")
    expect(page.get_by_label("Message")).to_have_value("What?")
    for _ in range(2):
        press(page, "Remove the image")
    send(page, "What?")
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(picture(0))}},
        {"type": "text", "text": "What?"},
    ]
    assert (
        last_turn(page, ".content").text_content() == reply(server, [user(parts)], model="tower")["content"]
    )


def test_weights_and_mixes(page, server):
    page.get_by_label("Weight of all").fill("0.5")
    press(page, "Mix the chosen")
    label = "0.5 \N{MULTIPLICATION SIGN} all"
    mix_label = f"{label} + 1 \N{MULTIPLICATION SIGN} language"
    choose(page, "all", mix_label)
    send(page, "Hi")
    expect(last_turn(page, "h3")).to_have_text([label, mix_label])
    mixes = [{"all": 0.5}, {"all": 0.5, "language": 1}]
    texts = [reply(server, [user("Hi")], adapter=mix)["content"] for mix in mixes]
    assert last_turn(page, ".content").all_text_contents() == texts


def test_a_served_adapter_has_a_column_beside_its_base(browser, adapters, tiny_vlm, tmp_path):
    folder = copy_folder(adapters["language"], tmp_path / "run")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tiny_vlm)}))
    with (
        closing(Server(folder, "--served-model-name", "shop", *as_flags({}, SMALL))) as server,
        browser.new_page() as page,
    ):
        page.goto(server.url)
        expect(page.locator("#models label")).to_have_text(["base", "shop"])
        page.get_by_label("Max tokens").fill("6")
        send(page, "Hi")
        texts = [reply(server, [user("Hi")], model=name)["content"] for name in ("base", "shop")]
        assert last_turn(page, ".content").all_text_contents() == texts and texts[0] != texts[1]

        page.get_by_label("Weight of shop").fill("0")
        press(page, "New conversation")
        send(page, "Hi")
        assert last_turn(page, ".content").all_text_contents() == [texts[0]] * 2


def test_answers_share_a_batch_and_stop(page, server):
    page.get_by_label("Max tokens").fill("200")
    set_fields(page, ignore_eos=True)
    before = server.wait_until_idle()["steps_total"]
    send(page, "Hi")
    expect(last_turn(page, "[role=status]")).to_have_text([re.compile("200 tokens .* cut off")] * 3)
    assert server.wait_until_idle()["steps_total"] - before < 3 * 200  # one after another takes that many

    press(page, "New conversation")
    # These fill the batch, so that the page's answers cannot end before they are stopped.
    endless = {"prompt": "Hi", "max_tokens": 200, "n": 128, "ignore_eos": True}
    with server.send("/v1/completions", endless):
        server.wait_until(lambda now: now["sequences_waiting"] > 0, "the batch is full")
        page.get_by_label("Message").fill("Hi")
        press(page, "Send")
        press(page, "Stop")
        expect(last_turn(page, "[role=status]")).to_have_text(["Stopped"] * 3)
        server.wait_until(lambda now: now["requests_in_flight"] == 1, "the page's requests have left")
    expect(page.locator("#send")).to_be_enabled()


def test_more_answers_than_connections(page):
    page.get_by_role("checkbox", name="language").uncheck()
    for weight in range(2, 7):
        expect(page.get_by_text("six connections")).to_be_hidden()
        page.get_by_label("Weight of all").fill(str(weight))
        press(page, "Mix the chosen")
    page.get_by_label("Weight of all").fill("1")
    expect(page.get_by_text("six connections")).to_be_visible()
    send(page, "Hi")
    expect(last_turn(page, "[role=status]")).to_have_text([re.compile(r"\d tokens? in")] * 7)


def test_reasoning_and_tool_calls_stand_apart(page, server, adapters, tmp_path):
    pytest.importorskip("llguidance")

    folder = copy_folder(adapters["language"], tmp_path / "thinker")
    template = HERMES.replace("is false", "is false else '<think>'")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with loaded_and_chosen(page, server, "new", folder):
        send(page, "Hi")
        assert (
            last_turn(page, ".reasoning .text").text_content()
            == reply(server, [user("Hi")], model="new")["reasoning"]
        )
        expect(last_turn(page, ".reasoning")).to_be_visible()
        expect(last_turn(page, ".content")).to_be_empty()

        page.get_by_label("Reasoning effort").select_option("none")
        page.get_by_label("Max tokens").fill("")
        page.get_by_label("Tools").fill(json.dumps(TOOLS))
        set_fields(page, tool_choice={"type": "function", "function": {"name": "add"}})
        send(page, "Add one.")
        assert json.loads(last_turn(page, ".call code").text_content()).keys() == {"x"}

        page.get_by_label("Result of add").fill("Seven")
        set_fields(page, max_tokens=2)
        (body,) = send(page, "")
        *_, called, result = body["messages"]
        assert result == {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "Seven"}
        expect(last_turn(page, "[role=status]")).to_contain_text("2 tokens")


def test_text_stays_text(page, server, adapters):
    pytest.importorskip("llguidance")
    with loaded_and_chosen(page, server, MARKUP, adapters["language"]):
        set_fields(page, structured_outputs={"choice": [MARKUP]}, max_tokens=100)
        send(page, MARKUP)
    assert page.locator(".question, h3, .content").all_text_contents() == [MARKUP] * 3
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text(f"The model {MARKUP!r} does not exist")
    assert page.locator("img, b").count() == 0


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed.")
def test_copied_code_runs_and_holds_no_key(page):
    def run(language, *interpreter):
        page.get_by_label("Language", exact=True).last.select_option(language)
        press(page, "Copy")
        expect(page.locator("#copy")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert "secret" not in code
        environment = os.environ | {"JAXMM_API_KEY": "secret"}
        return subprocess.check_output(interpreter, input=code.encode(), env=environment).decode()

    choose(page, "all")
    set_fields(page, top_k=5, ignore_eos=True, stop=None, return_token_ids=True)
    send(page, QUOTES)
    text = last_turn(page, ".content").text_content()
    press(page, "Code")
    assert json.loads(run("curl", "sh"))["choices"][0]["message"]["content"] == text
    assert run("Python", sys.executable) == f"{text}\n"


def test_mistakes_are_named(page):
    for label, wrong, right, words in [
        ("Top p", "2", "", "Top p: "),
        ("Tools", "[", "", "Tools (JSON): "),
        ("More fields", "[]", "", "must be an object"),
        ("More fields", '{"n": 2}', "", "cannot set n"),
        ("Weight of all", "", "1", "The weight of all must be a number."),
    ]:
        page.get_by_label(label).fill(wrong)
        assert send(page, "Hi") == []
        expect(page.get_by_role("alert")).to_contain_text(words)
        page.get_by_label(label).fill(right)
    choose(page, "base")
    page.context.set_offline(True)
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
