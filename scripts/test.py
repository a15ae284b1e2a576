"""Set up and run every check: lint, types, and the tests in several environments.

    python3 scripts/test.py [--only NAME]... [--quick | --thorough] [arguments for pytest]

`reference` is this Python with torch and peft. `jax-oldest` and `jax-newest` are Python 3.12 or newer without
torch, with the first JAX that runs the Pallas kernels and with the newest. --thorough adds `lowest`, with
the lowest version of each dependency that pyproject.toml allows.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from environments import ROOT, VARIABLES, Environment, find_python, lowest_versions

TORCH = "torch==2.13.0"
OLDEST_KERNEL_JAX = "0.11.2"
KERNEL_PYTHON = (3, 12)
SUITE_NAMES = ["reference", "jax-oldest", "jax-newest"]
LOWEST_EXTRAS = ["serve", "structured", "parquet", "excel", "heic", "video", "tensorboard"]
LINTERS = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]]
# It lints the pages' scripts and styles.
BIOME = ["npx", "--yes", "@biomejs/biome@2.6.12", "ci", "--error-on-warnings"]
QUICK_TESTS = [
    "tests/test_layout.py",
    "tests/test_request.py",
    "tests/engine/test_embed.py",
    "tests/engine/test_generation.py",
    "tests/outputs/test_detokenizer.py",
    "tests/parity/test_adapters.py",
    "tests/runtime/test_memory_plan.py",
    "tests/scheduling/test_caches.py",
    "tests/scheduling/test_scheduler.py",
]
# The system's programs that some checks need: each one's Debian package, and what is skipped without it.
SYSTEM_TOOLS = {
    "chromium": ("chromium", "the browser tests"),
    "npx": ("npm", "linting the pages"),
}
if platform.machine() == "x86_64":
    SYSTEM_TOOLS["qemu-aarch64"] = ("qemu-user", "running NEON code")
    SYSTEM_TOOLS["aarch64-linux-gnu-ld"] = ("binutils-aarch64-linux-gnu", "running NEON code")
PYTEST_FOUND_NO_TESTS = 5
# OpenMP's threads would otherwise spin on the cores that the other suites need.
TEST_VARIABLES = {"OMP_WAIT_POLICY": "PASSIVE", "OMP_NUM_THREADS": "1", **VARIABLES, "JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Suite:
    environment: Environment
    markers: str
    left_out: tuple[str, ...] = ("thorough",)  # the markers that wait for --thorough
    is_reference: bool = False


def reference_suite() -> Suite:
    return Suite(Environment("reference", extras="dev", from_pip=[TORCH]), "not kernels", is_reference=True)


def lowest_suite() -> Suite:
    tools = ["pytest", "hypothesis", "jsonschema", "openai", "httpx"]  # An old Starlette tests with httpx.
    environment = Environment("lowest", requirements=[*lowest_versions(LOWEST_EXTRAS), *tools])
    return Suite(environment, "not reference and not real_weights and not kernels and not thorough")


def kernel_suites(python: str, *, thorough: bool) -> list[Suite]:
    jax = "jax"
    tools = ["pytest", "hypothesis"]
    if sys.platform == "linux":  # these compile the kernels for a GPU without one being present
        jax = "jax[cuda13-local]"  # the plugin of its own version, without CUDA's libraries
        tools += ["nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm"]
    oldest = [f"{jax}=={OLDEST_KERNEL_JAX}"]
    # A thorough test is one more combination, so one run is enough unless it needs these JAXes.
    without_torch = "not reference and not real_weights and (kernels or not thorough)"
    # The other suites run the XLA path under both an older and a newer JAX than jax-oldest's.
    on_oldest = without_torch if thorough else f"kernels and {without_torch}"
    newest = Environment("jax-newest", python, requirements=[*tools, jax], upgrade=True)
    return [
        Suite(Environment("jax-oldest", python, requirements=[*tools, *oldest]), on_oldest),
        Suite(newest, without_torch, left_out=("thorough", "once")),
    ]


class Runner:
    """Runs suites side by side, and prints each stage's output in one piece when the stage ends."""

    def __init__(self, pytest_arguments: list[str], *, thorough: bool, quick: bool = False) -> None:
        self.pytest_arguments = pytest_arguments
        self.thorough = thorough
        self.quick = quick
        self.summary: list[str] = []
        self.failed = False
        self.ran_tests = False
        self.interrupted = False
        self._printing = threading.Lock()

    def run_suite(self, suite: Suite) -> None:
        environment = suite.environment
        is_ready = False
        with self._stage(f"{environment.name}: set-up") as output:
            environment.prepare(lambda command: self._run(command, output))
            output.clear()  # the installer's account matters only when it fails
            versions = "import jax, sys; print('Python', sys.version.split()[0], 'with JAX', jax.__version__)"
            self._run([environment.python, "-c", versions], output)
            is_ready = True
        if not is_ready:
            return
        for linter in LINTERS if suite.is_reference and not self.pytest_arguments else []:
            with self._stage(" ".join(linter)) as output:
                self._run([environment.python, "-m", *linter], output)
        if suite.is_reference and not self.pytest_arguments and shutil.which("npx"):
            with self._stage("biome") as output:
                self._run(BIOME, output)
        with self._stage(f"{environment.name}: pytest") as output:
            markers = " and not ".join([suite.markers, *([] if self.thorough else suite.left_out)])
            pytest = [environment.python, "-m", "pytest", "-q", "-rfE", "--durations=5", "-m", markers]
            if suite.is_reference and not self.pytest_arguments:  # It is most of the work.
                pytest += ["-n", "2", "--dist", "loadfile"]
            pytest += ["-o", f"cache_dir={environment.folder / 'pytest-cache'}", *self.pytest_arguments]
            pytest += QUICK_TESTS if self.quick else []
            try:
                self._run(pytest, output)
                self.ran_tests = True
            except subprocess.CalledProcessError as error:
                # A selection may hold nothing for this environment.
                if not (self.pytest_arguments and error.returncode == PYTEST_FOUND_NO_TESTS):
                    raise

    def provide_system_tools(self, *, may_install: bool) -> None:
        """Only CI installs them."""
        missing = dict(needed for tool, needed in SYSTEM_TOOLS.items() if not shutil.which(tool))
        if not (missing and may_install and shutil.which("apt-get")):
            self.summary += [f"SKIPPED {purpose}: install {package}." for package, purpose in missing.items()]
            return
        apt = ["sudo"] * bool(os.geteuid()) + ["apt-get", "--yes", "--quiet"]
        with self._stage("system tools: set-up") as output:
            self._run([*apt, "update"], output)
            self._run([*apt, "install", "--no-install-recommends", *missing], output)
            output.clear()

    @contextmanager
    def _stage(self, title: str) -> Iterator[list[str]]:
        """Time and report a stage, which ends at the first command that fails. Yields its output so far."""
        self._print(f"... {title}")
        output: list[str] = []
        start, verdict = time.monotonic(), "ok"
        try:
            yield output
        except subprocess.CalledProcessError:
            self.failed = True
            verdict = "FAILED"
        line = f"{verdict:<7}{time.monotonic() - start:5.0f} s  {title}"
        self.summary.append(line)
        self._print(f"\n=== {line}\n{''.join(output)}")

    def _run(self, command: list[str], output: list[str]) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        process = subprocess.run(
            command, cwd=ROOT, env=TEST_VARIABLES, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output.append(process.stdout.decode(errors="replace"))
        process.check_returncode()

    def _print(self, text: str) -> None:
        with self._printing:
            print(text, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--only", action="append", choices=[*SUITE_NAMES, "lowest"], help="run in this environment only"
    )
    tier = parser.add_mutually_exclusive_group()
    tier.add_argument("--quick", action="store_true", help="lint, types and the core's tests: two minutes")
    tier.add_argument("--thorough", action="store_true", help="also run the tests that CI leaves out")
    options, pytest_arguments = parser.parse_known_args()
    wanted = options.only or (["reference"] if options.quick else SUITE_NAMES)
    if options.thorough and not options.only:
        wanted = [*wanted, "lowest"]

    python = find_python(KERNEL_PYTHON)
    available = [reference_suite(), *(kernel_suites(python, thorough=options.thorough) if python else [])]
    available.append(lowest_suite())
    suites = [suite for suite in available if suite.environment.name in wanted]
    runner = Runner(pytest_arguments, thorough=options.thorough, quick=options.quick)
    in_ci = os.environ.get("CI", "").lower() in ("true", "1")
    if skipped := sorted(set(wanted) - {suite.environment.name for suite in suites}):
        reason = (
            f"{' and '.join(skipped)}, and so the Pallas kernels' tests: found no Python "
            f"{KERNEL_PYTHON[0]}.{KERNEL_PYTHON[1]} or newer on PATH, in pyenv or in uv."
        )
        if in_ci:
            sys.exit(f"CI may not skip {reason}")
        runner.summary.append(f"SKIPPED {reason}")

    start = time.monotonic()
    runner.provide_system_tools(may_install=in_ci)
    with ThreadPoolExecutor(max_workers=os.cpu_count()) as pool:
        try:
            list(pool.map(runner.run_suite, suites))
        except KeyboardInterrupt:
            runner.interrupted = True
            return 130
    passed = runner.ran_tests and not runner.failed
    verdict = "Passed" if passed else "FAILED" if runner.failed else "No tests ran"
    print(*runner.summary, f"{verdict} in {time.monotonic() - start:.0f} s.", sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
