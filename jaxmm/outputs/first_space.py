"""Some templates end a prompt with "Assistant:", and so leave the space before the answer to the model.

A `Result` has the exact text. The commands, batch jobs and the playground drop that space.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jaxmm.request import Request, SamplingParams

if TYPE_CHECKING:
    from jaxmm.inputs.builder import PromptBuilder


def first_space_is_the_templates(request: Request, params: SamplingParams, builder: "PromptBuilder") -> bool:
    """Otherwise it belongs to a text that the answer continues, or to a constraint."""
    skips_template = request.raw or not isinstance(request.prompt, str | None)
    continues = skips_template or request.continue_final_message or request.add_generation_prompt is False
    return not (continues or params.constraint) and builder.puts_space_before_answers


class FirstSpace:
    """Drops one space at the start, piece by piece. An indent stays."""

    def __init__(self) -> None:
        self._start = ""  # the first two characters, which tell the two apart

    def drop(self, piece: str) -> str:
        if self._start not in ("", " "):
            return piece
        text = self._start + piece
        self._start = text[:2]
        return text if text.startswith("  ") else text.removeprefix(" ")


def without_first_space(pieces: Iterable[str]) -> Iterator[str]:
    return filter(None, map(FirstSpace().drop, pieces))
