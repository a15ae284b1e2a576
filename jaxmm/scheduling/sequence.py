"""One sample of one request, as the scheduler and the runtime see it."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxmm.adapters.adapter import Adapter
from jaxmm.inputs.prompt import ImageSpan
from jaxmm.request import SamplingParams

PAGE_SIZE = 16
NO_SLOT = -1


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(eq=False, kw_only=True)
class Sequence:
    token_ids: list[int]  # the prompt, then what has been generated
    images: list[ImageSpan] = field(default_factory=list)
    adapter: Adapter | None = None
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_token_ids: frozenset[int] = frozenset()
    seed: int = 0
    sample_index: int = 0
    # A cache hit would skip the hidden states that prompt log-probabilities need.
    scores_prompt: bool = False

    prompt_length: int = field(init=False)
    cached_tokens: int | None = field(init=False, default=None)  # at first admission
    # Held while running. A seat is a row of the sampler's token history.
    pages: list[int] = field(init=False, default_factory=list)
    slot: int = field(init=False, default=NO_SLOT)
    seat: int = field(init=False, default=-1)
    num_scheduled: int = field(init=False, default=0)
    _page_keys: list[bytes] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.token_ids)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    def page_key(self, page: int) -> bytes:
        """A hash of all that decides a full page's keys and values: adapter, tokens and images so far."""
        while len(self._page_keys) <= page:
            start = len(self._page_keys) * PAGE_SIZE
            parent = (
                self._page_keys[-1] if self._page_keys else self.adapter.key if self.adapter else bytes(32)
            )
            digest = hashlib.sha256(parent)
            digest.update(np.array(self.token_ids[start : start + PAGE_SIZE], np.int32).tobytes())
            for span in self.images:
                if rows := feature_rows(span, start, start + PAGE_SIZE):
                    digest.update(span.image.key + span.token_indices[rows].tobytes())
            self._page_keys.append(digest.digest())
        return self._page_keys[page]


def feature_rows(span: ImageSpan, start: int, end: int) -> range:
    """The image's features whose tokens lie in start..end-1."""
    return range(*np.searchsorted(span.token_indices, (start, end)))


class Chunk(NamedTuple):
    """Tokens start..end-1 of a sequence, run in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.token_ids)
