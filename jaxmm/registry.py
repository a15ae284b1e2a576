"""The adapters that requests can name, each with the template, tokenizer and image settings it came with."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxmm.adapters.adapter import Adapter
from jaxmm.adapters.banks import MAX_RANK
from jaxmm.adapters.peft_reader import PeftReader, base_of
from jaxmm.checkpoints import locate
from jaxmm.errors import AdapterError, CheckpointError, InputError
from jaxmm.inputs.builder import PromptBuilder

logger = logging.getLogger(__name__)

BASE = "base"
Source = str | os.PathLike[str]


class Entry(NamedTuple):
    name: str | None
    adapter: Adapter | None
    builder: PromptBuilder


class Registry:
    def __init__(
        self, reader: PeftReader, builder: PromptBuilder, *, base_name: str, max_rank: int | None
    ) -> None:
        self._reader, self._base_name, self._max_rank = reader, base_name, max_rank or MAX_RANK
        self._base = Entry(None, None, builder)
        self.entries: dict[str, Entry] = {}
        self.default = BASE

    def read(self, name: str, source: Source) -> Entry:
        """Read and check an adapter, without registering it."""
        if not isinstance(name, str) or name in ("", BASE):
            raise AdapterError(
                f"{name!r} cannot name an adapter: use any text but {BASE!r}, which means none."
            )
        try:
            folder = locate(source)
            adapter = self._reader.read(folder)
            if adapter.rank > self._max_rank:
                raise AdapterError(f"its rank is {adapter.rank}, and max_lora_rank is {self._max_rank}.")
            entry = Entry(name, adapter, self._base.builder.for_adapter(folder))
        except (AdapterError, CheckpointError) as error:
            raise AdapterError(f"Adapter {name!r}: {error}") from None
        trained_on, _ = base_of(folder)
        if trained_on and Path(trained_on).name.lower() not in self._base_name.lower():
            logger.warning(
                "Adapter %r was trained on %s, and runs here on %s.", name, trained_on, self._base_name
            )
        return entry

    def remove(self, name: str) -> None:
        if name not in self.entries:
            raise AdapterError(self._unknown(name))
        del self.entries[name]

    def lookup(self) -> Callable[[str | None], Entry]:
        """Finds entries as they stand now, so that one call never mixes two versions of a name."""
        entries, default = {**self.entries, BASE: self._base}, self.default

        def find(name: str | None) -> Entry:
            name = default if name is None else name
            if not isinstance(name, str) or name not in entries:
                raise InputError(self._unknown(name))
            return entries[name]

        return find

    def _unknown(self, name: str) -> str:
        known = [BASE, *self.entries]
        more = f" and {len(known) - 10} more" if len(known) > 10 else ""
        return f"There is no adapter named {name!r}. Known: {', '.join(map(repr, known[:10]))}{more}."
