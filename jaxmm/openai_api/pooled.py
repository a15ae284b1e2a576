"""Calls that generate nothing: embeddings, labels, and the scores of documents for queries."""

import base64
import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from jaxmm.errors import InputError
from jaxmm.inputs.messages import user_turn
from jaxmm.openai_api.calls import ApiCall, Json
from jaxmm.request import Pooling, Request, Result

if TYPE_CHECKING:
    from jaxmm.engine.entry import Entry

_BLOCK_TOKENS = 256  # of a query, so that memory does not grow with the product of two lengths


@dataclass(kw_only=True)
class EmbeddingCall(ApiCall):
    as_base64: bool = False

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        data = []
        for index, result in enumerate(results):
            vector = np.asarray(result.embedding, "<f4")
            # Bytes would not say where a token's vector ends.
            is_packed = self.as_base64 and vector.ndim == 1
            embedding = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return {"object": "list", "model": self._model_name(results), "data": data, "usage": _usage(results)}


@dataclass(kw_only=True)
class ScoringCall(ApiCall):
    use_activation: bool = True

    def _scores(self, result: Result) -> list[float]:
        return np.asarray(result.probs if self.use_activation else result.logits).tolist()

    def _envelope(self, prefix: str, results: list[Result], /, **content: Any) -> Json:
        head = {"id": f"{prefix}-{self.id}", "object": "list", "created": self.created}
        return head | {"model": self._model_name(results), **content, "usage": _usage(results)}


class ClassifyCall(ScoringCall):
    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        data = []
        for index, result in enumerate(results):
            probs = self._scores(result)
            data.append({"index": index, "label": result.label, "probs": probs, "num_classes": len(probs)})
        return self._envelope("classify", results, data=data)


@dataclass(kw_only=True)
class ScoreCall(ScoringCall):
    """There is one query, or one for each document."""

    queries: list[Request]
    documents: list[Request]

    def fit(self, entry: "Entry") -> None:
        head = entry.head
        if head and head.kind == "classifier":
            if len(head.labels) > 1:
                raise InputError(f"A score needs a classifier with one label, not {len(head.labels)}.")
            pairs = zip(itertools.cycle(self.queries), self.documents)
            self.tasks = [(_together(*pair), Pooling("logits")) for pair in pairs]
            return
        prompts = head.prompts if head else {}
        of_queries = _pooling(["query"], prompts)
        of_documents = _pooling(["document", "passage", "corpus"], prompts)
        self.tasks = [(query, of_queries) for query in self.queries]
        self.tasks += [(document, of_documents) for document in self.documents]

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        scores = self._relevance(results)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return self._envelope("score", results, data=data)

    def _relevance(self, results: list[Result]) -> list[float]:
        if results[0].embedding is None:
            return [self._scores(result)[0] for result in results]
        vectors = [np.asarray(result.embedding) for result in results]
        queries = vectors[: len(self.queries)]
        documents = vectors[len(self.queries) :]
        return list(map(similarity, itertools.cycle(queries), documents))


@dataclass(kw_only=True)
class RerankCall(ScoreCall):
    top_n: int
    return_documents: bool

    def response(self, results: list[Result], tokenizer: Tokenizer) -> Json:
        ranked = sorted(enumerate(self._relevance(results)), key=lambda item: -item[1])
        top = ranked[: self.top_n or None]
        entries: list[Json] = [{"index": index, "relevance_score": score} for index, score in top]
        if self.return_documents:
            for entry in entries:
                entry["document"] = {"text": self.documents[entry["index"]].prompt}
        return self._envelope("rerank", results, results=entries)


def similarity(query: np.ndarray, document: np.ndarray) -> float:
    """Of unit vectors [size], their cosine. Of [tokens, size], each query token's best match, summed."""
    query, document = np.atleast_2d(query, document)
    blocks = (query[start : start + _BLOCK_TOKENS] for start in range(0, len(query), _BLOCK_TOKENS))
    return float(sum((block @ document.T).max(axis=1).sum() for block in blocks))


def _pooling(prompt_names: list[str], prompts: Collection[str]) -> Pooling:
    """With the first of these prompts that the model has."""
    return Pooling(prompt_name=next((name for name in prompt_names if name in prompts), None), raw=True)


def _together(query: Any, document: Any) -> Request:
    """Two turns, under the roles by which a cross-encoder's template knows them."""
    sides = {"query": query, "document": document}
    turns = [
        user_turn(side.prompt, len(side.images), len(side.videos or ())) | {"role": role}
        for role, side in sides.items()
    ]
    videos = [*(query.videos or ()), *(document.videos or ())]
    return replace(query, prompt=None, messages=turns, images=query.images + document.images, videos=videos)


def _usage(results: list[Result]) -> Json:
    tokens = sum(len(result.prompt_token_ids) for result in results)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
