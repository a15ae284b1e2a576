"""Constrained decoding: which tokens keep an answer on its way to JSON that fits a schema."""

import functools
import json
import textwrap
import threading
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers import Tokenizer

from jaxmm.errors import InputError

# A space, or a line break and its indentation. Given more, a small model spends its tokens on white space.
_DEFAULTS: Any = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,16}"}
# A keyword that cannot be enforced is an error, whatever the schema's own "x-guidance" says.
_OVERRIDES: Any = {"lenient": False, "coerce_one_of": False}
_END = "<|jaxmm_end_of_json|>"

_vocabularies: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()
_lock = threading.Lock()


class Constraint:
    """One sample's place in its schema. Both methods raise InputError if the answer cannot go on."""

    def __init__(self, matcher: Any, vocab_size: int, end: int, stop_token_ids: frozenset[int]) -> None:
        self._matcher, self._stop_token_ids = matcher, stop_token_ids
        is_stop = np.zeros(vocab_size, bool)
        is_stop[list(stop_token_ids)] = True
        self._stops, self._others = _pack(is_stop), _pack(~is_stop & (np.arange(vocab_size) != end))

    def allowed(self) -> np.ndarray:
        """uint32 [ceil(vocab_size / 32)]: token i may come next if bit i % 32 of word i // 32 is set."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        mask = np.zeros_like(self._others)
        mask[: len(words)] = words[: len(mask)]  # the tokenizer may be larger or smaller than the head
        mask &= self._others
        if self._matcher.is_accepting():
            mask |= self._stops
        if not mask.any():
            raise InputError("json_schema needs a token that is a stop token, or that the model lacks.")
        return mask

    def advance(self, token: int) -> None:
        if token not in self._stop_token_ids:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"json_schema cannot be followed: {_shorten(self._matcher.get_error())}")


def make_constraint(
    schema: str, tokenizer: Tokenizer, *, vocab_size: int, stop_token_ids: frozenset[int]
) -> Constraint:
    """`schema` is JSON text, and `vocab_size` the head's. Thread-safe. Raises InputError."""
    stop_token_ids = frozenset(token for token in stop_token_ids if token < vocab_size)
    if not stop_token_ids:
        raise InputError("json_schema needs a stop token to end the answer with: leave out ignore_eos.")
    with _lock:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = _read_vocabulary(tokenizer)
        vocabulary = _vocabularies[tokenizer]
    compiled = _compile(schema, vocabulary)
    with _lock:
        constraint = Constraint(compiled.deep_copy(), vocab_size, vocabulary.eos_token, stop_token_ids)
    constraint.allowed()  # some schemas fail only here
    return constraint


def _read_vocabulary(tokenizer: Tokenizer) -> Any:
    try:
        from llguidance import LLTokenizer
    except ImportError:
        raise InputError("json_schema needs llguidance: install jaxmm's `structured` extra.") from None
    # Stop tokens differ by request, so llguidance gets an end token of its own.
    extended = Tokenizer.from_str(tokenizer.to_str())
    extended.add_special_tokens([_END])
    try:
        return LLTokenizer(extended.to_str(), eos_token=extended.token_to_id(_END))
    except ValueError as error:
        raise InputError(f"json_schema does not work with this tokenizer: {_shorten(str(error))}") from None


@functools.lru_cache(maxsize=32)
def _compile(schema: str, vocabulary: Any) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_DEFAULTS, overrides=_OVERRIDES)
    except ValueError as error:
        raise InputError(f"json_schema is not a JSON schema: {_shorten(str(error))}") from None
    # After a template's "Assistant:", models and their adapters have learnt to begin with a space.
    checked = json.dumps(json.loads(grammar)["grammars"][0]["json_schema"])
    grammar = LLMatcher.grammar_from_lark(f'start: " "? value\nvalue: %json {checked}')
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise InputError(f"json_schema cannot be enforced: {_shorten(problem)}")
    return matcher


def _pack(flags: np.ndarray) -> np.ndarray:
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view("<u4")


def _shorten(message: str) -> str:
    return textwrap.shorten(message, 300)
