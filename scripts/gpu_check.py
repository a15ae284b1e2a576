"""Check and time the kernels and the engine on a CUDA machine, with no network and nothing installed.

    python scripts/gpu_check.py [--part checks|throughput|peer | --tune] [--json FILE] [--only TEXT] [--toy]

The exit status is 0 only if every check passed. docs/kernels.md explains the table.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # runs from a clone

COLUMNS = {
    "status": "status",
    "error": "error",
    "limit": "limit",
    "ms": "ms",
    "xla_ms": "XLA ms",
    "bandwidth_share": "of copy",
}
TOTAL_SECONDS = 450
SECONDS_PER_CHECK = 180


def table_row(name: str, cells: list[Any], note: str = "") -> str:
    texts = (f"{cell:.4g}" if isinstance(cell, float) else cell or "-" for cell in cells)
    return f"{name:<48}{''.join(f'{text:>11}' for text in texts)}  {note}".rstrip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose name contains this")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, in the interpreter, on the CPU")
    job = parser.add_mutually_exclusive_group()
    job.add_argument(
        "--part",
        choices=["checks", "throughput", "peer"],
        default="checks",
        help="checks: the kernels and the engine (the default)\nthroughput: jaxmm on a random 7B model\n"
        "peer: transformers + PEFT on the same job; needs torch and peft",
    )
    job.add_argument("--tune", action="store_true", help="time block sizes, and keep this card's best")
    arguments = parser.parse_args()
    if arguments.tune and arguments.toy:
        parser.error("--tune needs a GPU's timings, so it does not go with --toy")
    if arguments.part == "peer":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch needs the card
    os.environ["HF_HUB_OFFLINE"] = "1"
    if arguments.toy:
        os.environ["JAX_PLATFORMS"] = "cpu"

    from gpu_checks import tuning
    from gpu_checks.catalogue import checks_of, describe_machine
    from gpu_checks.supervisor import run_checks

    available = tuning.trials() if arguments.tune else checks_of(arguments.part, toy=arguments.toy)
    checks = {name: check for name, check in available.items() if arguments.only in name}
    if not checks:
        parser.error(f"no check's name contains {arguments.only!r}; they are: {'; '.join(available)}")
    report: dict[str, Any] = {"interpreted": arguments.toy, "machine": None, "checks": []}

    def save() -> None:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")

    try:
        save()
    except OSError as error:
        parser.error(f"cannot write {arguments.json}: {error.strerror}")

    seconds_each = SECONDS_PER_CHECK if arguments.part == "checks" else TOTAL_SECONDS
    outcomes = run_checks(
        {"machine": describe_machine, **checks}, total_seconds=TOTAL_SECONDS, seconds_each=seconds_each
    )
    _, machine = next(outcomes)
    report["machine"] = machine
    print(", ".join(f"{key}: {value}" for key, value in machine.items() if key != "status"))
    if not arguments.toy and machine.get("platform") != "gpu":
        outcomes.close()
        parser.exit(2, "JAX finds no CUDA GPU. --toy runs small checks in the interpreter.\n")

    print(table_row("check", list(COLUMNS.values())))
    for name, outcome in outcomes:
        print(table_row(name, [outcome.get(key) for key in COLUMNS], outcome.get("note", "")), flush=True)
        report["checks"].append({"name": name, **outcome})
        save()  # after each check, in case the machine is taken away
    passed = sum(check["status"] == "passed" for check in report["checks"])
    print(f"{passed} of {len(checks)} checks passed. Wrote {arguments.json}.")
    if arguments.tune:
        print(tuning.keep_fastest(report["checks"], machine["backend"], machine["device"]))
    return int(passed < len(checks))


if __name__ == "__main__":
    sys.exit(main())
