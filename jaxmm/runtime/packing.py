"""The scheduler's chunks become the padded arrays of one step, on the host."""

from itertools import accumulate, groupby
from typing import Any

import numpy as np

from jaxmm.runtime.sampling import IN_PROMPT, IS_STOP, ONE_OUTPUT, SamplingBatch
from jaxmm.runtime.step import DecoderBatch, HeadBatch
from jaxmm.scheduling.sequence import NO_SLOT, PAGE_SIZE, Chunk, Sequence
from pallas_kernels.lora import Segments
from pallas_kernels.paged_attention import RaggedBatch

OUT_OF_BOUNDS = np.iinfo(np.int32).max  # a write there is dropped
SMALLEST_BATCH, SECOND_BATCH = 4, 16


def buckets(largest: int, *, on_cpu: bool) -> list[int]:
    """The sizes to compile, for steps of up to `largest` tokens or rows.

    Small steps are bound by reading the weights, so finer buckets would only add compilations. But a CPU
    multiplies one row half as fast again as two.
    """
    powers = [1 << n for n in range(largest.bit_length()) if 1 << n >= SECOND_BATCH]
    if largest <= SMALLEST_BATCH:
        return [SMALLEST_BATCH]
    return [*[1] * on_cpu, *(size for size in (SMALLEST_BATCH, *powers) if size < largest), largest]


def _padded(values: Any, length: int, fill: int = 0) -> Any:
    array = np.full(length, fill, np.int32)
    array[: len(values)] = values
    return array


def pack_decoder(
    chunks: list[Chunk], drops_embedding: Any, *, max_num_seqs: int, max_pages: int, axes: int
) -> DecoderBatch:
    """`drops_embedding` [bucket] is passed through. With no chunks, the step changes nothing."""
    num_tokens = len(drops_embedding)
    num_sequences = min(num_tokens, max_num_seqs)
    lengths = [chunk.end - chunk.start for chunk in chunks]
    starts = [0, *accumulate(lengths)]
    page_table: Any = np.zeros((num_sequences, max_pages), np.int32)
    token_ids: list[int] = []
    indices: list[int] = []
    for row, (sequence, start, end, _) in enumerate(chunks):
        page_table[row, : len(sequence.pages)] = sequence.pages
        token_ids += sequence.token_ids[start:end]
        if end > len(sequence.token_ids):
            token_ids.append(-1 - sequence.seat)
        indices += range(start, end)
    padded_indices = _padded(indices, num_tokens)
    positions: Any = np.tile(padded_indices, (axes, 1))
    for first, (sequence, start, end, _) in zip(starts, chunks if axes > 1 else (), strict=False):
        if sequence.positions is not None:
            positions[:, first : first + end - start] = sequence.positions_of(start, end)
    rows = np.repeat(np.arange(len(chunks)), np.array(lengths, int))
    return DecoderBatch(
        token_ids=_padded(token_ids, num_tokens),
        positions=positions,
        pages=_padded(page_table[rows, padded_indices[: len(rows)] // PAGE_SIZE], num_tokens, OUT_OF_BOUNDS),
        page_offsets=padded_indices % PAGE_SIZE,
        drops_embedding=drops_embedding,
        ragged=RaggedBatch(
            _padded(starts, num_sequences + 1, starts[-1]),
            _padded([chunk.end for chunk in chunks], num_sequences),
            page_table,
        ),
        segments=_segments(chunks, starts, num_sequences),
    )


def pack_head(chunks: list[Chunk], rows: list[int], bucket: int) -> HeadBatch:
    """`rows` are the indices of the chunks that sample."""
    chunks = [chunks[row] for row in rows]
    return HeadBatch(
        _padded(rows, bucket), _segments(chunks, range(bucket + 1), bucket), _sampling(chunks, bucket)
    )


def _segments(chunks: list[Chunk], first_rows: Any, length: int) -> Segments:
    """Merge neighbouring chunks of one slot; chunk i has rows first_rows[i]..first_rows[i + 1]-1."""
    table = np.zeros((3, length), np.int32)
    first = used = 0
    for slot, group in groupby([chunk.sequence.slot for chunk in chunks]):
        after = first + len(list(group))
        if slot != NO_SLOT:
            table[:, used] = first_rows[first], first_rows[after], slot
            used += 1
        first = after
    return Segments(*table)


def history_row(sequence: Sequence, vocab_size: int) -> np.ndarray:
    """[vocab] int32, as the sampler reads it."""
    row = np.zeros(vocab_size, np.int32)
    row[[token for token in sequence.token_ids[: sequence.prompt_length] if token < vocab_size]] = IN_PROMPT
    row[[token for token in sequence.stop_token_ids if token < vocab_size]] |= IS_STOP
    np.add.at(row, sequence.token_ids[sequence.prompt_length :], ONE_OUTPUT)
    return row


def _sampling(chunks: list[Chunk], length: int) -> SamplingBatch:
    def zeros(dtype: Any = np.float32, *shape: int) -> Any:
        return np.zeros((length, *shape), dtype)

    batch: Any = SamplingBatch(
        seat=_padded([chunk.sequence.seat for chunk in chunks], length, OUT_OF_BOUNDS),
        temperature=zeros(),
        top_k=zeros(np.int32),
        top_p=zeros(),
        min_p=zeros(),
        entropy=zeros(np.uint32, 4),
        wants_top=zeros(bool),
        constrained=zeros(bool),
        uses_history=zeros(bool),
        bans_stop=zeros(bool),
        presence_penalty=zeros(),
        frequency_penalty=zeros(),
        repetition_penalty=zeros(),
    )
    for row, (sequence, _, end, _) in enumerate(chunks):
        params = sequence.params
        if params.logprobs:
            batch.wants_top[row] = True
        if sequence.allowed is not None:
            batch.constrained[row] = True
        if params.temperature:
            batch.temperature[row] = params.temperature
            batch.top_k[row] = max(params.top_k, 0)
            batch.top_p[row] = params.top_p if params.top_p < 1 else 0
            batch.min_p[row] = params.min_p
            batch.entropy[row] = (*divmod(sequence.seed % 2**64, 2**32), sequence.sample_index, end)
        if end < sequence.history_until:
            batch.uses_history[row] = True
            batch.bans_stop[row] = end - sequence.prompt_length < params.min_tokens
            batch.presence_penalty[row] = params.presence_penalty
            batch.frequency_penalty[row] = params.frequency_penalty
            batch.repetition_penalty[row] = params.repetition_penalty
    return batch
