"""One request on its way through the engine: its samples, when they stop, and its result."""

import dataclasses
import math
import secrets
from typing import Literal

import numpy as np
from tokenizers import Tokenizer

from jaxmm.adapters.adapter import Adapter
from jaxmm.errors import InputError, JaxmmError
from jaxmm.inputs.prompt import Prompt
from jaxmm.outputs.detokenizer import Detokenizer
from jaxmm.outputs.grammar import make_constraint
from jaxmm.request import Pooling, Result, SamplingParams
from jaxmm.runtime.runner import StepOutputs
from jaxmm.runtime.sampler import TokenScore
from jaxmm.scheduling.sequence import Chunk, Sequence

NOT_FINITE = "The model's output is not finite: its weights or the adapter's overflow."


class Sample:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.sequence = sequence
        self.detokenizer = Detokenizer(tokenizer, list(sequence.token_ids), sequence.params)
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.pooled = np.zeros(1, np.float32)
        self.finish_reason: Literal["stop", "length", "error"] | None = None
        self.error: JaxmmError | None = None
        self._constraint = None
        if isinstance(schema := sequence.params.json_schema, str):
            stops = sequence.stop_token_ids
            self._constraint = make_constraint(schema, tokenizer, vocab_size=vocab_size, stop_token_ids=stops)
            sequence.allowed, sequence.needs_own_tokens = self._constraint.allowed(), True

    def advance(self, chunk: Chunk, row: int, outputs: StepOutputs) -> None:
        """Take the outputs of a step in which `chunk` had this row. A pre-empted prompt starts over."""
        if row in outputs.prompt_scores:
            self.prompt_scores[chunk.start :] = outputs.prompt_scores[row]
        if row in outputs.sampled:
            self._add_token(outputs.sampled[row])
        elif row in outputs.pooled:
            self.pooled = outputs.pooled[row] + (self.pooled if chunk.start else 0)
            if not np.isfinite(self.pooled).all():
                self.fail(JaxmmError(NOT_FINITE))
            elif chunk.is_last:
                self.finish_reason = "stop"

    def _add_token(self, sampled: TokenScore) -> None:
        if math.isnan(sampled.logprob):
            return self.fail(JaxmmError(NOT_FINITE))
        sequence = self.sequence
        sequence.scores_prompt = False
        sequence.token_ids.append(sampled.token)
        self.scores.append(sampled)
        if sampled.token in sequence.stop_token_ids or self.detokenizer.add(sampled.token):
            self.finish_reason = "stop"
        elif len(sequence.token_ids) >= sequence.max_length:
            self.finish_reason = "length"
        elif self._constraint:
            try:
                self._constraint.advance(sampled.token)
                sequence.allowed = self._constraint.allowed()
            except InputError as error:
                self.fail(error)
        if self.finish_reason:
            self.detokenizer.finish()

    def fail(self, error: JaxmmError) -> None:
        self.finish_reason, self.error = "error", error


class Generation:
    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams | Pooling,
        *,
        adapter: Adapter | None,
        adapter_name: str | None,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        self.prompt, self._adapter_name = prompt, adapter_name
        self._pooling = params if isinstance(params, Pooling) else None
        params = SamplingParams() if isinstance(params, Pooling) else params
        if (length := len(prompt.token_ids)) + (not self._pooling) > max_model_len:
            features = sum(span.image.num_features for span in prompt.images)
            images = f", {features} of them for images" if features else ""
            problem = "is too long" if self._pooling else "leaves no room for an answer"
            raise InputError(
                f"The prompt has {length} tokens{images}, which {problem}: max_model_len is {max_model_len}."
            )
        max_length = (
            length if self._pooling else min(length + (params.max_tokens or max_model_len), max_model_len)
        )
        seed = secrets.randbits(64) if params.seed is None else params.seed
        stop_token_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else eos_token_ids)
        sequences = [
            Sequence(
                token_ids=list(prompt.token_ids),
                images=prompt.images,
                positions=prompt.positions,
                max_length=max_length,
                pooling=self._pooling.kind if self._pooling else None,
                adapter=adapter,
                params=params,
                stop_token_ids=stop_token_ids,
                seed=seed,
                sample_index=index,
                scores_prompt=params.prompt_logprobs is not None and index == 0,
            )
            for index in range(params.n)
        ]
        self.samples = [Sample(sequence, tokenizer, vocab_size) for sequence in sequences]

    @property
    def finished(self) -> bool:
        return bool(self.samples[0].finish_reason) and all(sample.finish_reason for sample in self.samples)

    @property
    def error(self) -> JaxmmError | None:
        return next((sample.error for sample in self.samples if sample.error), None)

    def result(self) -> Result:
        results = [self._sample_result(sample) for sample in self.samples]
        return dataclasses.replace(results[0], samples=results)

    def _sample_result(self, sample: Sample) -> Result:
        sequence, params = sample.sequence, sample.sequence.params
        assert sample.finish_reason
        result = Result(
            text=sample.detokenizer.text,
            token_ids=sequence.token_ids[sequence.prompt_length :],
            finish_reason=sample.finish_reason,
            adapter=self._adapter_name,
            prompt_token_ids=sequence.token_ids[: sequence.prompt_length],
            cached_tokens=sequence.cached_tokens or 0,
        )
        if self._pooling:
            vector = sample.pooled / (sequence.prompt_length if self._pooling.kind == "mean" else 1)
            result.embedding = (
                vector / max(float(np.linalg.norm(vector)), 1e-12) if self._pooling.normalize else vector
            )
        if params.logprobs is not None:
            result.logprobs = [score.logprob for score in sample.scores]
            result.top_logprobs = [score.top for score in sample.scores]
        if params.prompt_logprobs is not None:
            scores = self.samples[0].prompt_scores
            result.prompt_logprobs = [None, *(score.logprob for score in scores)]
            result.top_prompt_logprobs = [None, *(score.top for score in scores)]
        return result
