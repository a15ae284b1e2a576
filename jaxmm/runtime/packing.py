"""The scheduler's chunks become the padded arrays of one step, on the host."""

from itertools import groupby
from typing import Any

import numpy as np

from jaxmm.runtime.sampling import IN_PROMPT, IS_STOP, ONE_OUTPUT, SamplingBatch
from jaxmm.runtime.step import StepBatch
from jaxmm.scheduling.sequence import NO_SLOT, PAGE_SIZE, Chunk, Sequence, feature_rows, pages_for
from pallas_kernels.lora import Segments
from pallas_kernels.paged_attention import RaggedBatch

PAST_ANY_POOL = np.iinfo(np.int32).max


def buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two from `smallest`, ending with `largest`."""
    return [
        *(1 << n for n in range(largest.bit_length()) if smallest <= 1 << n < largest),
        max(smallest, largest),
    ]


def _padded(values: Any, length: int, dtype: Any = np.int32, fill: int = 0) -> Any:
    array = np.full(length, fill, dtype)
    array[: len(values)] = values
    return array


def pack(
    chunks: list[Chunk], image_features: Any, *, num_tokens: int, max_num_seqs: int, max_model_len: int
) -> StepBatch:
    """`image_features` [num_tokens, hidden] is passed through. With no chunks, the step changes nothing."""
    num_sequences = min(num_tokens, max_num_seqs)
    lengths = [end - start for _, start, end in chunks]
    query_starts = np.cumsum(_padded([0, *lengths], num_sequences + 1), dtype=np.int32)
    page_table: Any = np.zeros((num_sequences, pages_for(max_model_len)), np.int32)
    is_image: Any = np.zeros(num_tokens, bool)
    token_ids: list[int] = []
    positions: list[int] = []
    for row, (sequence, start, end) in enumerate(chunks):
        page_table[row, : len(sequence.pages)] = sequence.pages
        if start < sequence.prompt_length:
            for span in sequence.images:
                is_image[span.token_indices[feature_rows(span, start, end)] - start + len(token_ids)] = True
        token_ids += sequence.token_ids[start:end]
        positions += range(start, end)
    padded_positions = _padded(positions, num_tokens)
    rows = np.repeat(np.arange(len(chunks)), lengths) if chunks else []
    pages = page_table[rows, padded_positions[: len(positions)] // PAGE_SIZE]
    slots = [chunk.sequence.slot for chunk in chunks]
    return StepBatch(
        token_ids=_padded(token_ids, num_tokens),
        positions=padded_positions,
        pages=_padded(pages, num_tokens, fill=PAST_ANY_POOL),
        page_offsets=padded_positions % PAGE_SIZE,
        is_image=is_image,
        image_features=image_features,
        ragged=RaggedBatch(query_starts, _padded([chunk.end for chunk in chunks], num_sequences), page_table),
        token_segments=_segments(slots, query_starts, num_sequences),
        sequence_segments=_segments(slots, np.arange(num_sequences + 1), num_sequences),
        sampling=_sampling(chunks, num_sequences),
    )


def _segments(slots: list[int], first_rows: np.ndarray, length: int) -> Segments:
    """Merge neighbouring sequences of one slot; sequence i has rows first_rows[i]..first_rows[i + 1]-1."""
    table = np.zeros((3, length), np.int32)
    first = used = 0
    for slot, group in groupby(slots):
        after = first + len(list(group))
        if slot != NO_SLOT:
            table[:, used] = first_rows[first], first_rows[after], slot
            used += 1
        first = after
    return Segments(*table)


def _bans_stop(sequence: Sequence) -> bool:
    return sequence.num_generated < sequence.params.min_tokens


def uses_history(sequence: Sequence) -> bool:
    params = sequence.params
    penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalised) or _bans_stop(sequence)


def history_row(sequence: Sequence, vocab_size: int) -> np.ndarray:
    """[vocab] int32, as the sampler reads it."""
    row = np.zeros(vocab_size, np.int32)
    row[sequence.token_ids[: sequence.prompt_length]] = IN_PROMPT
    row[[token for token in sequence.stop_token_ids if token < vocab_size]] |= IS_STOP
    np.add.at(row, sequence.token_ids[sequence.prompt_length :], ONE_OUTPUT)
    return row


def _sampling(chunks: list[Chunk], length: int) -> SamplingBatch:
    def zeros(dtype: Any = np.float32, *shape: int) -> Any:
        return np.zeros((length, *shape), dtype)

    batch: Any = SamplingBatch(
        temperature=zeros(),
        top_k=zeros(np.int32),
        top_p=zeros(),
        min_p=zeros(),
        entropy=zeros(np.uint32, 4),
        wants_top=zeros(bool),
        uses_history=zeros(bool),
        seat=zeros(np.int32),
        bans_stop=zeros(bool),
        presence_penalty=zeros(),
        frequency_penalty=zeros(),
        repetition_penalty=zeros(),
    )
    for row, chunk in enumerate(chunks):
        sequence, params = chunk.sequence, chunk.sequence.params
        if not chunk.samples:
            continue
        batch.wants_top[row] = bool(params.logprobs)
        if params.temperature:
            batch.temperature[row] = params.temperature
            batch.top_k[row] = max(params.top_k, 0)
            batch.top_p[row] = params.top_p if params.top_p < 1 else 0
            batch.min_p[row] = params.min_p
            batch.entropy[row] = (*divmod(sequence.seed % 2**64, 2**32), sequence.sample_index, chunk.end)
        if uses_history(sequence):
            batch.uses_history[row] = True
            batch.seat[row] = sequence.seat
            batch.bans_stop[row] = _bans_stop(sequence)
            batch.presence_penalty[row] = params.presence_penalty
            batch.frequency_penalty[row] = params.frequency_penalty
            batch.repetition_penalty[row] = params.repetition_penalty
    return batch
