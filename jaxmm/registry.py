"""The adapters that requests can name, each with the template, tokenizer and image settings it came with."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxmm.adapters.adapter import MAX_RANK, Adapter, Needs
from jaxmm.adapters.store import AdapterStore, Registered
from jaxmm.checkpoints import files, locate
from jaxmm.errors import AdapterError, CheckpointError, InputError
from jaxmm.inputs.builder import PromptBuilder

logger = logging.getLogger(__name__)

BASE = "base"
Source = str | os.PathLike[str]


class Entry(NamedTuple):
    name: str | None
    weights: Registered | None
    builder: PromptBuilder
    stop_token_ids: frozenset[int] = frozenset()  # beside the model's


Finder = Callable[[str | None], Entry]


@contextmanager
def _named(name: str | None) -> Iterator[None]:
    try:
        yield
    except (AdapterError, CheckpointError) as error:
        raise AdapterError(f"Adapter {name!r}: {error}") from None


class Registry:
    def __init__(
        self, store: AdapterStore, builder: PromptBuilder, *, base_name: str, max_rank: int | None
    ) -> None:
        self.store, self._base_name, self._max_rank = store, base_name, max_rank or MAX_RANK
        self._base = Entry(None, None, builder)
        self._other_bases: set[str] = set()
        # Replaced and never changed, so that a call can keep the entries that it began with.
        self.entries: dict[str, Entry] = {}
        self.default = BASE

    def check(self, name: str, source: Source, *, folder: Path | None = None, read: bool = True) -> Entry:
        """Check an adapter without registering it. Unless `read`, its weights wait for its first request."""
        if not isinstance(name, str) or name in ("", BASE):
            raise AdapterError(
                f"{name!r} cannot name an adapter: use any text but {BASE!r}, which means none."
            )
        with _named(name):
            folder = folder or locate(source)
            weights, outline = self.store.register(folder, read=read)
            if outline.rank > self._max_rank:
                raise AdapterError(f"its rank is {outline.rank}, and max_lora_rank is {self._max_rank}.")
            builder = self._base.builder.for_adapter(
                folder, vocab_size=weights.needs.embedding_rows, source_name=os.fspath(source)
            )
            generation = folder / files.GENERATION_CONFIG
            stops = stop_token_ids(files.read_json(generation) if generation.is_file() else {})
        # An adapter whose tokenizer has another end token was trained to stop there.
        if builder.eos_token_id not in (None, self._base.builder.eos_token_id):
            stops |= {builder.eos_token_id or 0}
        trained_on = outline.config.base_model
        differs = PurePosixPath(trained_on).name.lower() not in self._base_name.lower()
        if differs and trained_on not in self._other_bases:
            self._other_bases.add(trained_on)
            logger.warning(
                "Adapter %r was trained on %s, and runs here on %s.", name, trained_on, self._base_name
            )
        return Entry(name, weights, builder, stops)

    def add(self, entries: dict[str, Entry]) -> None:
        self._forget(*entries.keys() & self.entries.keys())
        self.entries = self.entries | entries
        for entry in entries.values():
            if entry.weights and entry.weights.cached:
                self.store.get(entry.weights)

    def remove(self, name: str) -> None:
        if name not in self.entries:
            raise AdapterError(self._unknown(name))
        self._forget(name)
        self.entries = {other: entry for other, entry in self.entries.items() if other != name}

    def lookup(self) -> Finder:
        """Finds entries as they stand now, so that one call never mixes two versions of a name."""
        entries, default = self.entries, self.default

        def find(name: str | None) -> Entry:
            name = default if name is None else name
            if not isinstance(name, str) or (name not in entries and name != BASE):
                raise InputError(self._unknown(name))
            return entries.get(name, self._base)

        return find

    def adapter(self, entry: Entry) -> Adapter | None:
        """An entry's weights, which may have to be read."""
        with _named(entry.name):
            return self.store.get(entry.weights) if entry.weights else None

    def _forget(self, *names: str) -> None:
        for name in names:
            if weights := self.entries[name].weights:
                self.store.forget(weights)

    def _unknown(self, name: str) -> str:
        known = [BASE, *self.entries]
        more = f" and {len(known) - 10} more" if len(known) > 10 else ""
        return f"There is no adapter named {name!r}. Known: {', '.join(map(repr, known[:10]))}{more}."


def stop_token_ids(settings: dict[str, Any]) -> frozenset[int]:
    """The `eos_token_id` of a config."""
    given = settings.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {given!r}.")
    return frozenset(token for token in ids if token >= 0)


def all_needs(entries: dict[str, Entry]) -> list[Needs]:
    return [entry.weights.needs for entry in entries.values() if entry.weights]
