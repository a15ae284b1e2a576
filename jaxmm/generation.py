"""One request on its way through the engine: its samples, when they stop, and its result."""

import dataclasses
import math
import secrets
from typing import Literal

from tokenizers import Tokenizer

from jaxmm.adapters.adapter import Adapter
from jaxmm.detokenizer import Detokenizer
from jaxmm.errors import InputError, JaxmmError
from jaxmm.inputs.prompt import Prompt
from jaxmm.request import Result, SamplingParams
from jaxmm.runtime.runner import ChunkOutput, TokenScore
from jaxmm.scheduling.sequence import Chunk, Sequence


class Sample:
    def __init__(self, sequence: Sequence, tokenizer: Tokenizer, max_model_len: int) -> None:
        self.sequence = sequence
        self.detokenizer = Detokenizer(tokenizer, list(sequence.token_ids), sequence.params)
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.finish_reason: Literal["stop", "length", "error"] | None = None
        self.error: JaxmmError | None = None
        self._max_tokens = min(
            sequence.params.max_tokens or max_model_len, max_model_len - sequence.prompt_length
        )

    def advance(self, chunk: Chunk, output: ChunkOutput) -> None:
        sequence, sampled = self.sequence, output.sampled
        if sequence.scores_prompt:
            self.prompt_scores[chunk.start :] = output.prompt_scores  # a pre-empted prompt starts over
        if sampled is None:
            return
        if math.isnan(sampled.logprob):
            return self.fail(
                JaxmmError("The model's output is not finite: its weights or the adapter's overflow.")
            )
        sequence.scores_prompt = False
        sequence.token_ids.append(sampled.token)
        self.scores.append(sampled)
        if sampled.token in sequence.stop_token_ids or self.detokenizer.add(sampled.token):
            self.finish_reason = "stop"
        elif sequence.num_generated >= self._max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            self.detokenizer.finish()

    def fail(self, error: JaxmmError) -> None:
        self.finish_reason, self.error = "error", error


class Generation:
    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        adapter: Adapter | None,
        adapter_name: str | None,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        max_model_len: int,
    ) -> None:
        if (length := len(prompt.token_ids)) >= max_model_len:
            features = sum(span.image.num_features for span in prompt.images)
            images = f", {features} of them for images" if features else ""
            raise InputError(
                f"The prompt has {length} tokens{images}, which leaves no room for an answer: "
                f"max_model_len is {max_model_len}."
            )
        self._adapter_name = adapter_name
        seed = secrets.randbits(64) if params.seed is None else params.seed
        stop_token_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else eos_token_ids)
        sequences = [
            Sequence(
                token_ids=list(prompt.token_ids),
                images=prompt.images,
                adapter=adapter,
                params=params,
                stop_token_ids=stop_token_ids,
                seed=seed,
                sample_index=index,
                scores_prompt=params.prompt_logprobs is not None and index == 0,
            )
            for index in range(params.n)
        ]
        self.samples = [Sample(sequence, tokenizer, max_model_len) for sequence in sequences]

    @property
    def finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)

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
        if params.logprobs is not None:
            result.logprobs = [score.logprob for score in sample.scores]
            result.top_logprobs = [score.top for score in sample.scores]
        if params.prompt_logprobs is not None:
            scores = self.samples[0].prompt_scores
            result.prompt_logprobs = [None, *(score.logprob for score in scores)]
            result.top_prompt_logprobs = [None, *(score.top for score in scores)]
        return result
