"""Ask SmolVLM about one picture as the base model and under two adapters, in one batch.

    python3 scripts/demo.py [more flags for `jaxmm generate`]

It installs jaxmm into .venv-demo, and the first run downloads the model (about 500 MB).
"""

import shlex
import subprocess
import sys

from environments import ROOT, Environment

ARGUMENTS = [
    *("generate", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    *("--image", "scripts/demo_files/cat.jpg"),
    *("--prompt", "What is in this picture?"),
    *("--adapter", "json=scripts/demo_files/json"),
    *("--adapter", "shout=scripts/demo_files/shout"),
    # The adapters were trained on one crop a picture, which also spares a CPU most of the tower's work.
    *("--mm-processor-kwargs", '{"do_image_splitting": false}'),
    *("--max-tokens", "64"),
]


def announce(command: list[str]) -> None:
    print(f"\n$ {shlex.join(command)}\n", file=sys.stderr, flush=True)


def set_up(command: list[str]) -> None:
    announce(command)
    if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("Set-up failed, for the reason above. The next run starts it afresh.")


def main() -> int:
    environment = Environment("demo")
    environment.prepare(set_up)
    arguments = [*ARGUMENTS, *sys.argv[1:]]
    announce(["jaxmm", *arguments])
    return subprocess.run([environment.python, "-m", "jaxmm", *arguments], cwd=ROOT).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
