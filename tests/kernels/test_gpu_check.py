import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gpu_checks.supervisor import run_checks

from tests.kernels.harness import HAS_KERNELS

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"
passes = functools.partial(dict, status="passed")


def run_script(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.kernels
@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2 or newer")
def test_toy_run_prints_a_table_and_writes_json(tmp_path):
    done = run_script(tmp_path, "--toy")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 of 4 checks passed" in done.stdout and "RACE DETECTED" not in done.stdout
    report = json.loads((tmp_path / "gpu_check.json").read_text())
    assert report["interpreted"] and report["machine"]["platform"] == "cpu"
    assert [check["name"] for check in report["checks"]] == [
        "attention",
        "LoRA",
        "tower: XLA attention",
        "engine",
    ]
    for check in report["checks"]:
        assert 0 < check["error"] <= check["limit"] and check["ms"] > 0 and check["xla_ms"] > 0


def test_without_a_gpu_it_says_so(tmp_path):
    done = run_script(tmp_path)
    assert done.returncode == 2 and "no CUDA GPU" in done.stderr and "Traceback" not in done.stderr


def test_an_error_or_a_crash_does_not_stop_the_rest():
    checks = {"raises": functools.partial(int, "x"), "dies": functools.partial(os._exit, 7), "last": passes}
    outcomes = dict(run_checks(checks, total_seconds=600, seconds_each=600))
    assert [outcome["status"] for outcome in outcomes.values()] == ["failed", "failed", "passed"]
    assert "ValueError" in outcomes["raises"]["note"] and "status 7" in outcomes["dies"]["note"]


def test_a_hang_is_cut_off_and_what_is_left_is_listed():
    checks = {"hangs": functools.partial(time.sleep, 600), "last": passes}
    outcomes = dict(run_checks(checks, total_seconds=1, seconds_each=600))
    assert "no result" in outcomes["hangs"]["note"] and outcomes["last"]["status"] == "not run"
