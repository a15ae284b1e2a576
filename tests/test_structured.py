"""Token masks, judged by walking them at random and validating what comes out."""

import json

import numpy as np
import pytest
from small_tokenizers import make_tokenizer

from jaxmm import InputError
from jaxmm.outputs.grammar import make_constraint

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {
            "type": "array",
            "items": {"enum": ["café", "</s>", '"}\nstart: /.*/', None]},
            "maxItems": 2,
        },
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}
BYTE_LEVEL = make_tokenizer("byte_level")
STOP = BYTE_LEVEL.token_to_id("</s>")


def constrain(schema, tokenizer=BYTE_LEVEL, *, extra_rows=0, stops=(STOP,)):
    size = tokenizer.get_vocab_size() + extra_rows
    return make_constraint(json.dumps(schema), tokenizer, vocab_size=size, stop_token_ids=frozenset(stops))


def allowed_ids(constraint):
    return np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "prepend"])
@pytest.mark.parametrize("extra_rows", [-1, 0, 70])
def test_every_walk_ends_in_valid_json(kind, extra_rows):
    tokenizer, rng, texts = make_tokenizer(kind), np.random.default_rng(0), set()
    stop, size = tokenizer.token_to_id("</s>"), tokenizer.get_vocab_size()
    for _ in range(10):
        constraint, tokens = constrain(SCHEMA, tokenizer, extra_rows=extra_rows, stops=[stop]), []
        assert constraint.allowed().shape == (-(-(size + extra_rows) // 32),)
        while stop not in (ids := allowed_ids(constraint)):
            assert max(ids) < min(size, size + extra_rows)
            tokens.append(int(rng.choice(ids)))
            constraint.advance(tokens[-1])
        assert ids == [stop]
        texts.add(text := tokenizer.decode(tokens))
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(texts) == 10


def test_a_number_may_stop_or_go_on_and_a_stop_token_is_never_text():
    one, seven = map(BYTE_LEVEL.token_to_id, "17")
    constraint = constrain({"type": "integer"}, stops=[STOP, seven])
    assert {one, seven, STOP} & set(allowed_ids(constraint)) == {one}
    constraint.advance(one)
    assert {one, seven, STOP} <= set(allowed_ids(constraint))


def test_white_space_is_bounded():
    space, newline = map(BYTE_LEVEL.token_to_id, "ĠĊ")
    for start in ("Ġ", "{Ġ", "Ġ{Ċ" + "Ġ" * 16):
        constraint = constrain(SCHEMA)
        for character in start:
            constraint.advance(BYTE_LEVEL.token_to_id(character))
        assert not {space, newline} & set(allowed_ids(constraint))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "animal"}, "animal"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ([1], "json_schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(InputError, match=cause):
        constrain(schema)


def test_other_refusals_name_their_cause():
    with pytest.raises(InputError, match="ignore_eos"):
        constrain(SCHEMA, stops=[])
    with pytest.raises(InputError, match="this tokenizer"):
        constrain(SCHEMA, make_tokenizer("unigram"), stops=[2])
    with pytest.raises(InputError, match="cannot be followed"):
        constrain(SCHEMA).advance(BYTE_LEVEL.token_to_id("x"))
