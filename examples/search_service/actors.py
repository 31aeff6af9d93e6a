"""The service's actors. All that one needs is in its `__init__` arguments, so Ray can restart any of them."""

import collections
import dataclasses
import sys
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

import asyncdag

from . import models
from .documents import Passage
from .logs import REQUEST_ID, open_log

Hit = dict[str, Any]


class Stage(asyncdag.Actor, max_restarts=-1):
    def __init__(self) -> None:
        self.log = open_log(type(self).__name__)


class ModelStage(Stage, concurrency_groups={"compute": 1}):
    def __init__(self, threads: int) -> None:
        import torch
        import transformers

        super().__init__()
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()

    def _log_batch(self, verb: str) -> None:
        """A batch serves many requests, so it has no id of its own: each item's is in that item's context."""
        contexts = asyncdag.current().batch
        for request_id in dict.fromkeys(context.get(REQUEST_ID) for context in contexts):
            if request_id:
                self.log.info("%s in a batch of %d", verb, len(contexts), extra={"request_id": request_id})


class Cache(Stage):
    def __init__(self, size: int = 1024) -> None:
        super().__init__()
        self.size = size
        self.hits: collections.OrderedDict[tuple[str, int], list[Hit]] = collections.OrderedDict()

    async def lookup(self, query: str, limit: int) -> list[Hit] | None:
        hits = self.hits.get((query, limit))
        self.log.info("%s for %r", "miss" if hits is None else "hit", query)
        if hits is not None:
            self.hits.move_to_end((query, limit))
        return hits

    async def store(self, query: str, limit: int, hits: list[Hit]) -> None:
        self.hits[query, limit] = hits
        if len(self.hits) > self.size:
            self.hits.popitem(last=False)

    async def clear(self) -> None:
        self.hits.clear()


class Embedder(ModelStage):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.model = models.load_embedder()
        self.log.info("ready")

    @asyncdag.method(concurrency_group="compute")
    @asyncdag.batch(max_size=32, max_wait=0.002)
    async def embed(self, texts: list[str]) -> list[np.ndarray]:
        vectors = self.model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
        self._log_batch("embedded")
        return list(vectors)


class Index(Stage):
    def __init__(self, passages: list[Passage], vectors: np.ndarray) -> None:
        super().__init__()
        self.passages, self.vectors = passages, vectors

    async def nearest(self, vector: np.ndarray, count: int) -> list[Hit]:
        scores = self.vectors @ vector
        best = np.argsort(scores)[::-1][:count]
        self.log.info("chose %d of %d passages", len(best), len(self.passages))
        return [{"score": float(scores[at]), **dataclasses.asdict(self.passages[at])} for at in best]

    async def best(self, hits: list[Hit], scores: list[float], limit: int) -> list[Hit]:
        rescored = [hit | {"score": score} for hit, score in zip(hits, scores, strict=True)]
        return sorted(rescored, key=lambda hit: -hit["score"])[:limit]


class Reranker(ModelStage):
    def __init__(self, threads: int, name: str) -> None:
        super().__init__(threads)
        self.model = models.load_reranker(name)
        self.log.info("ready")

    @asyncdag.method(concurrency_group="compute")
    @asyncdag.batch(max_size=16, max_wait=0.002)
    async def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        """Say how well each passage answers its query."""
        scores = self.model.predict(pairs, show_progress_bar=False)
        self._log_batch("scored")
        return scores.tolist()


class Generator(ModelStage, concurrency_groups={"compute": 4}):
    """Up to four generations take turns on the compute loop, a token each."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.tokenizer, self.model = models.load_generator()
        self.model.requires_grad_(False)
        self.log.info("ready")

    @asyncdag.method(concurrency_group="compute")
    async def generate(self, prompt: str, max_tokens: int) -> AsyncIterator[str]:
        import torch
        from tokenizers.decoders import DecodeStream
        from transformers import NoRepeatNGramLogitsProcessor

        no_repeats = NoRepeatNGramLogitsProcessor(2)
        decoder = DecodeStream(skip_special_tokens=True)  # a character can span several tokens
        room = self.model.config.n_positions - max_tokens
        tokens = unseen = self.tokenizer(prompt, return_tensors="pt").input_ids[:, -room:]
        cache, count = None, 0
        try:
            while count < max_tokens:
                output = self.model(unseen, cache=cache, logits_to_keep=1)
                cache, unseen = output.cache, no_repeats(tokens, output.logits[:, -1]).argmax(-1, keepdim=True)
                if unseen.item() == self.tokenizer.eos_token_id:
                    break
                tokens, count = torch.cat([tokens, unseen], dim=1), count + 1
                if text := decoder.step(self.tokenizer.backend_tokenizer, unseen.item()):
                    yield text
        finally:
            self.log.info("%s after %d tokens", "stopped" if sys.exception() else "finished", count)
