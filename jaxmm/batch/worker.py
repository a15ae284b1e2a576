"""Answers a job's rows on one engine."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jaxmm.batch.media_files import Stamps, stamps_of
from jaxmm.batch.options import JobOptions
from jaxmm.batch.results import JsonObject, finite, openai_line, result_fields
from jaxmm.batch.rows import Row
from jaxmm.batch.tasks import Task, guarded_task
from jaxmm.data.values import content_digest
from jaxmm.data.writers.json_lines import encode_line
from jaxmm.errors import InputError, JaxmmError
from jaxmm.inputs.media.policy import guard
from jaxmm.openai_api import ApiCall, error_body, parse_body
from jaxmm.openai_api.errors import shortened
from jaxmm.outputs.first_space import FirstSpace, first_space_is_the_templates
from jaxmm.request import BASE, Mix, Request, Result, SamplingParams, mix_weights

if TYPE_CHECKING:
    from jaxmm.engine import Engine
    from jaxmm.engine.entry import Entry

Status = Literal["ok", "cut_off", "failed"]


class OutputLine(NamedTuple):
    """A row's line of output, without its end. A failed row has no adapter."""

    number: int
    line: bytes
    status: Status
    adapter: str | None = None
    fingerprint: str | None = None
    files: Stamps | None = None


class Names(NamedTuple):
    """What an engine's rows may name."""

    adapters: list[str]
    default: str
    base: frozenset[str]
    takes_video: bool = False
    flags_without_defaults: str = ""
    conditions: Mapping[str, str] = {}  # by adapter, a hash of what its fingerprint leaves out
    max_model_len: int | None = None

    def parts_of(self, name: str) -> list[str]:
        """A mix's adapters. Any other name stands for itself."""
        if name in self.adapters:
            return [name]
        try:
            return list(mix_weights(name) or [name])
        except InputError:
            return [name]


@dataclass
class _Running:
    number: int
    row: Row
    call: ApiCall | None = None
    num_tasks: int = 1
    task: Task | None = None  # a plain row's
    refusal: InputError | None = None
    files: Stamps = field(default_factory=dict)
    outcomes: dict[int, Result | JaxmmError] = field(default_factory=dict)


class _Original(NamedTuple):
    """The row whose media its copies for other adapters share."""

    row: Row
    request: Request
    files: Stamps


class Worker:
    """Relative paths of images and videos start at `folder`."""

    def __init__(self, engine: "Engine", options: JobOptions, folder: Path) -> None:
        self._service = engine.service
        self._options = options
        self._params = options.params or SamplingParams()
        self._folder = folder
        self._fingerprints: dict[str, str] = {}  # of registered names, since mixes are without number
        self._names = self.names()

    def names(self) -> Names:
        registry = self._service.registry
        model = self._service.model_name
        base = frozenset({BASE, model, Path(model).name} - registry.entries.keys())
        flags = self._service.flags_without_defaults(registry.entries.values(), self._params)
        entries = {BASE: registry.base} | registry.entries
        return Names(
            adapters=list(registry.entries),
            default=registry.default,
            base=base,
            flags_without_defaults=flags,
            conditions={name: content_digest(self._conditions(entry)) for name, entry in entries.items()},
            max_model_len=self._service.plan.max_model_len,
        )

    def _entry(self, adapter: str | Mix | None) -> "Entry":
        return self._service.registry.lookup()(adapter)

    def _conditions(self, entry: "Entry") -> dict[str, Any]:
        conditions = self._service.conditions(entry)
        conditions.pop("max_model_len", None)  # It may be raised for rows that did not fit.
        return conditions

    def fingerprint(self, adapter: str) -> str:
        from jaxmm.checkpoints.fingerprints import with_settings  # `jaxmm --help` must not wait for it.

        if adapter in self._fingerprints:
            return self._fingerprints[adapter]
        defaults = {} if self._options.pooled else self._entry(adapter).defaults_in_effect(self._params)
        fingerprint = with_settings(self._service.fingerprint(adapter), defaults)
        if adapter == BASE or adapter in self._service.registry.entries:
            self._fingerprints[adapter] = fingerprint
        return fingerprint

    def image_cost(self, row: Row) -> str | None:
        """A sentence on the row's first image, if it has one."""
        try:
            _, tasks = self._tasks(row)
            prompt = self._service.prepare(*tasks[0]).samples[0].sequence.prompt
        except JaxmmError:
            return None
        if not prompt.images:
            return None
        return (
            f"The first image costs {prompt.images[0].image.num_features:,} tokens, in a prompt of "
            f"{len(prompt.token_ids):,}. --mm-processor-kwargs changes that."
        )

    def answer(self, rows: Iterable[tuple[int, Row]]) -> Generator[OutputLine, None, None]:
        """Yields the answers to numbered rows as they end. Rows are taken a bounded way ahead."""
        owners: dict[int, _Running] = {}
        with closing(self._service.as_completed(self._all_tasks(rows, owners))) as outcomes:
            for position, outcome in outcomes:
                running = owners.pop(position)
                running.outcomes[position] = running.refusal or outcome
                if len(running.outcomes) == running.num_tasks:
                    yield self._answer(running)

    def _all_tasks(self, rows: Iterable[tuple[int, Row]], owners: dict[int, _Running]) -> Iterator[Task]:
        """Notes in `owners` whose task stands at each position."""
        positions = itertools.count()
        original: _Original | None = None
        for number, row in rows:
            running = _Running(number, row)
            try:
                running.call, tasks = self._tasks(row)
            except InputError as error:
                running.refusal = error
                # The engine refuses an empty request in its turn, so a run of bad rows is never held here.
                tasks = [(Request(adapter=BASE), None)]
            else:
                request, params = tasks[0]
                if self._options.each_adapter and original and _is_copy(row, original.row):
                    # Its images and videos are then read and processed once.
                    shared = replace(request, images=original.request.images, videos=original.request.videos)
                    tasks = [(shared, params)]
                else:
                    original = _Original(row, request, stamps_of((each for each, _ in tasks), self._folder))
                running.files = original.files
                running.task = (request, params)
            running.num_tasks = len(tasks)
            for task in tasks:
                owners[next(positions)] = running
                yield task

    def _tasks(self, row: Row) -> tuple[ApiCall | None, list[Task]]:
        if row.error:
            raise InputError(row.error)
        for name, value in {"id": row.id, **row.kept, **row.own}.items():
            if finite(value) != value:  # 1e999 is JSON, but is read as infinity, which is not
                raise InputError(f"The field {name!r} holds a number too large to copy. Put it in quotes.")
        if row.is_openai:
            call = parse_body(row.fields["url"], row.fields["body"], base_names=self._names.base)
            return call, self._openai_tasks(call)
        return None, [guarded_task(row, self._options, self._service.registry.lookup(), self._folder)]

    def _openai_tasks(self, call: ApiCall) -> list[Task]:
        if call.stream:
            raise InputError("stream is not supported in a batch file.")
        adapter = BASE if call.model in self._names.base else call.model or self._options.adapter
        call.fit(self._entry(call.mix or adapter))
        tasks: list[Task] = []
        for request, params in call.tasks:
            request = replace(request, cache_salt=call.cache_salt)
            if request.adapter is None:
                request = replace(request, adapter=self._options.adapter)
            tasks.append((guard(request, self._options.images, relative_to=self._folder), params))
        return tasks

    def _answer(self, running: _Running) -> OutputLine:
        results = []
        for _, outcome in sorted(running.outcomes.items()):
            if isinstance(outcome, JaxmmError):
                return OutputLine(running.number, self._failed_line(running.row, outcome), "failed")
            results.append(outcome)
        adapter = results[0].adapter or BASE
        if running.call:
            body = running.call.response(results, self._entry(adapter).builder.tokenizer)
            content = openai_line(running.row, 200, body)
        else:
            assert running.task
            fields = self._plain_fields(running.task, results[0])
            content = running.row.beside(fields, self._options.classify)
        samples = [sample for result in results if result.embedding is None for sample in result.samples]
        is_cut_off = any(sample.finish_reason == "length" for sample in samples)
        return OutputLine(
            number=running.number,
            line=encode_line(content),
            status="cut_off" if is_cut_off else "ok",
            adapter=adapter,
            fingerprint=self.fingerprint(adapter),
            files=running.files,
        )

    def _plain_fields(self, task: Task, result: Result) -> JsonObject:
        request, params = task
        if not isinstance(params, SamplingParams):
            return result_fields(result, has_schema=False)
        if first_space_is_the_templates(request, params, self._entry(result.adapter or BASE).builder):
            for each in (result, *result.samples):
                each.text = FirstSpace().drop(each.text)
        return result_fields(result, has_schema=params.json_schema is not None)

    def _failed_line(self, row: Row, error: JaxmmError) -> bytes:
        message = shortened(f"{row.unit} {row.line}: {error}" if row.line else str(error))
        if row.is_openai:
            status, body = error_body(error)
            code = body["error"]["code"] or body["error"]["type"]
            content = openai_line(row, status, body, {"code": code, "message": message})
        else:
            fields = {}
            if self._options.each_adapter:
                fields["adapter"] = None if row.fields["adapter"] == BASE else row.fields["adapter"]
            content = row.beside(fields | {"error": message}, self._options.classify)
        return encode_line(finite(content))


def _is_copy(row: Row, other: Row) -> bool:
    """Whether they hold the very same values, but for the adapter."""
    names = (row.fields.keys() | other.fields.keys()) - {"adapter"}
    return row.training is other.training and all(row.fields.get(x) is other.fields.get(x) for x in names)
