"""Both versions of paged attention against float64. Unused pool places and query rows always hold NaN."""

import numpy as np
import pytest
from gpu_checks.cases import TOLERANCE, AttentionCase, row_error

CASES = {
    "prefill and decode": AttentionCase([(1, 150), (30, 47), (1, 1), (25, 25)], tokens=64),
    "page and block boundaries": AttentionCase(
        [(1, n) for n in (15, 16, 17, 63, 64, 65, 128, 129)], tokens=64
    ),
    "a chunk that fills the bucket": AttentionCase([(64, 290)], tokens=64),
    "the most items": AttentionCase([(5, 9), (20, 20), (21, 70)], tokens=46, kv_heads=1, max_sequences=3),
    "no sequence": AttentionCase([], tokens=64),
    "one token": AttentionCase([(1, 70)], tokens=1, kv_heads=1, group_size=4, head_dim=256),
    "no grouping": AttentionCase([(3, 3), (100, 110)], tokens=128, group_size=1, max_sequences=2),
    "groups of 7": AttentionCase([(1, 33), (9, 80), (1, 5), (5, 5)], tokens=16, group_size=7, head_dim=128),
    "groups of 8": AttentionCase([(1, 20), (1, 200)], tokens=2, group_size=8, max_sequences=2),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_float64(run, case):
    operands = case.operands()
    assert row_error(run(case, operands), case.reference(*operands)) <= TOLERANCE["bfloat16"]


def test_random_batches(run):
    rng = np.random.default_rng(0)
    for _ in range(2):
        ends = np.sort(rng.choice(np.arange(1, 65), rng.integers(1, 9), replace=False))
        case = AttentionCase([(n, n + rng.integers(100)) for n in np.diff(ends, prepend=0)], tokens=64)
        operands = case.operands()
        assert row_error(run(case, operands), case.reference(*operands)) <= TOLERANCE["bfloat16"], case


def test_a_sequence_of_nan_leaves_its_neighbours_alone(run):
    case = AttentionCase([(3, 20), (2, 40), (1, 7)], tokens=64)
    queries, pool, batch = case.operands()
    clean = run(case, (queries, pool, batch))
    queries[3:5] = pool[batch.page_table[1, :3]] = np.nan
    poisoned = run(case, (queries, pool, batch))
    assert np.isnan(poisoned[3:5]).all()
    assert np.array_equal(np.delete(poisoned, [3, 4], axis=0), np.delete(clean, [3, 4], axis=0))


def test_the_twin_keeps_float32_precision():
    case = AttentionCase([(1, 150), (30, 47)], tokens=32, dtype="float32")
    operands = case.operands()
    assert row_error(case.run(*operands, backend="xla"), case.reference(*operands)) <= TOLERANCE["float32"]
