"""Both versions of multi-LoRA against float64. Unused slots always hold NaN."""

import functools

import numpy as np
import pytest
from gpu_checks.cases import TOLERANCE, LoraCase, row_error

fused_case = functools.partial(LoraCase, rows=192, in_features=576, parts=(128, 64, 64))

CASES = {
    "segments across tiles": fused_case([(1, 3, 2), (3, 140, 0), (150, 151, 1), (191, 192, 2)]),
    "a tile of base rows": fused_case([(0, 64, 3), (128, 192, 1)]),
    "the most items": fused_case([(24 * n + (n > 0), 24 * n + 24, n % 4) for n in range(8)]),
    "no segment": fused_case([]),
    "one row": LoraCase([(0, 1, 3)], rows=1, in_features=1536, rank=32),
    "an adapter per row": LoraCase(
        [(n, n + 1, n % 3) for n in range(8)], rows=8, parts=(64, 64, 64), rank=64
    ),
    "rows that fill no tile": LoraCase([(60, 100, 1)], rows=100, parts=(256, 128), rank=128),
    "the largest rank": LoraCase([(0, 9, 0), (9, 12, 2), (13, 16, 1)], rows=16, in_features=64, rank=256),
}


def base_rows(case):
    return [row for row in range(case.rows) if not any(start <= row < end for start, end, _ in case.segments)]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_float64_and_leaves_base_rows_alone(run, case):
    operands = case.operands()
    output = run(case, operands)
    assert row_error(output, case.reference(*operands)) <= TOLERANCE["bfloat16"]
    assert np.array_equal(output[base_rows(case)], operands[0][base_rows(case)])


def test_random_segments(run):
    rng = np.random.default_rng(0)
    for _ in range(2):
        edges = np.sort(rng.choice(193, 9, replace=False))
        case = fused_case([(edges[n], edges[n + 1], rng.integers(4)) for n in range(8) if rng.random() < 0.7])
        operands = case.operands()
        assert row_error(run(case, operands), case.reference(*operands)) <= TOLERANCE["bfloat16"], case


@pytest.mark.parametrize("broken", ["a", "b", "x"])
def test_overflow_stays_in_its_own_rows(run, broken):
    case = fused_case([(0, 5, 0), (5, 7, 1), (9, 70, 2)])
    y, x, bank, segments = operands = case.operands()
    clean = run(case, operands)
    {"a": bank.a[1], "b": bank.b[1], "x": x[5:7]}[broken][...] = np.inf
    poisoned = run(case, (y, x, bank, segments))
    assert not np.isfinite(poisoned[5:7]).any()
    assert np.array_equal(np.delete(poisoned, [5, 6], axis=0), np.delete(clean, [5, 6], axis=0))


def test_the_twin_keeps_float32_precision_at_any_width():
    case = LoraCase([(1, 3, 2), (3, 30, 0)], rows=32, in_features=50, parts=(70, 9), rank=5, dtype="float32")
    operands = case.operands()
    assert row_error(case.run(*operands, backend="xla"), case.reference(*operands)) <= TOLERANCE["float32"]
