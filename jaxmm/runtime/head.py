"""Running the head: choosing each sequence's next token, and scoring prompts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxmm.runtime.packing import as_words, history_row, pack_head, padded, sampler_for
from jaxmm.runtime.programs import Programs
from jaxmm.runtime.sampling import Sampler, Scores
from jaxmm.runtime.shapes import SCORED_ROWS, Program
from jaxmm.runtime.slots import Slots, write_row
from jaxmm.scheduling.sequence import NO_SLOT, Chunk, Sequence, TokenScore


def token_scores(scores: Scores, num_top: Iterable[int | None]) -> Iterator[TokenScore]:
    """Waits for the device. `num_top` says how many likeliest tokens each row wants."""
    tokens, logprobs = np.asarray(scores.tokens).tolist(), np.asarray(scores.logprobs).tolist()
    for row, count in enumerate(num_top):
        top = [np.asarray(each)[row, :count].tolist() for each in scores.top] if count else None
        yield TokenScore(tokens[row], logprobs[row], dict(zip(*top, strict=True)) if top else {})


class HeadCall(NamedTuple):
    """The sequences of a step that one head serves."""

    program: Program
    words: jax.Array
    sequences: list[Sequence]
    constrained: list[int]  # the indices of those under a grammar

    def start(self, programs: Programs, offset: jax.Array, last: jax.Array) -> Scores:
        """One pass, from each chunk's last hidden state."""
        size = (self.program.bucket, self.program.part.module.vocab_size)
        masks = programs.state["masks", size] if self.program.variant == Sampler.FULL else None
        if self.constrained:
            masks = np.array(masks)
            masks[self.constrained] = [self.sequences[index].allowed for index in self.constrained]
        scores = programs.run(self.program, self.words, offset, last, masks)
        scores.tokens.copy_to_host_async()
        scores.logprobs.copy_to_host_async()
        return scores


def head_calls(chunks: list[Chunk], programs: Programs, slots: Slots, *, hurried: bool) -> Iterator[HeadCall]:
    put, own_heads = programs.shapes.sharding.put_whole, {slot for slot, x in slots.loaded.items() if x.head}
    indices_by_head = defaultdict(list)
    for index, (sequence, _, _, is_last) in enumerate(chunks):
        if is_last and not sequence.pooling:
            indices_by_head[sequence.slot if sequence.slot in own_heads else NO_SLOT].append(index)
    for slot, indices in indices_by_head.items():
        head, sequences = slots.head(slot), [chunks[index].sequence for index in indices]
        sampler = max(map(sampler_for, sequences))
        [program] = programs.choose("head", len(indices), sampler, [head], hurried)
        for each in sequences:
            if each.length < each.history_until and not each.has_history:
                write_history(programs, each.row, history_row(each, head.module.vocab_size))
                each.has_history = True  # From here on, the device keeps it.
        words = put(as_words(pack_head(chunks, indices, program.bucket, sampler)))
        constrained = [index for index, each in enumerate(sequences) if each.allowed is not None]
        yield HeadCall(program, words, sequences, constrained)


def write_history(programs: Programs, row: int, values: np.ndarray) -> None:
    name = ("history", len(values))
    programs.state[name] = write_row(programs.state[name], np.int32(row), values)


def score_prompt(chunk: Chunk, hidden: np.ndarray, programs: Programs, slots: Slots) -> list[TokenScore]:
    """The scores of the prompt's tokens after the chunk's first. `hidden` [rows, hidden] starts there."""
    sequence, head = chunk.sequence, slots.head(chunk.sequence.slot)
    targets = sequence.token_ids[chunk.start + 1 : min(chunk.end + 1, sequence.prompt_length)]
    scored: list[TokenScore] = []
    for first in range(0, len(targets), SCORED_ROWS):
        some = targets[first : first + SCORED_ROWS]
        rows = np.pad(hidden[first : first + len(some)], ((0, SCORED_ROWS - len(some)), (0, 0)))
        words = as_words((np.array(sequence.slot, np.int32), padded(some, SCORED_ROWS)))
        scores = programs.run(Program("head", SCORED_ROWS, None, head), words, rows)
        scored += token_scores(scores, [sequence.params.prompt_logprobs] * len(some))
    vocab_size = head.module.vocab_size  # Molmo's image tokens are beyond it.
    return [each if each.token < vocab_size else each._replace(logprob=-math.inf) for each in scored]
