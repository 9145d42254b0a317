"""A model laid out on the devices. It plays episodes and scores tokens with the weights that it is lent."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.episodes import Draw, Group, Ids
from jaxrl.layout import Layout
from jaxrl.models.decoder import Params
from jaxrl.models.families import Architecture
from jaxrl.models.folder import Description
from jaxrl.rollouts.driver import Driver, Watch
from jaxrl.rollouts.rollout import Program
from jaxrl.sampler.engine import Sampler
from jaxrl.sampler.request import Sampling
from jaxrl.training.doctor import verified
from jaxrl.training.passes import Passes, passes, split_like
from jaxrl.trie import Packed, pack


class Actor:
    def __init__(self, model: Description, layout: Layout) -> None:
        self.model = model
        self.layout = layout = verified(model.arch, layout)
        self.sampler = self.new_sampler()
        self.passes = self.passes_of(model.arch)

    def passes_of(self, arch: Architecture) -> Passes:
        """Another model's, on the same devices and rows."""
        return passes(arch, self.layout.trainer, self.layout.remat, self.layout.scan)

    def new_sampler(self) -> Sampler:
        """With queues of its own, and no weights or pool until it borrows."""
        model = self.model
        return Sampler(self.model.arch, self.layout, lambda ids: model.tokenizer.decode(ids, special=True))

    def pack(self, pairs: Sequence[tuple[Ids, Ids]], groups: Sequence[int] | None = None) -> Packed:
        return pack(pairs, self.layout.row_tokens, self.layout.trainer.rows, groups)

    def logprobs(
        self, params: Params, pairs: Sequence[tuple[Ids, Ids]], temperature: float
    ) -> list[np.ndarray]:
        """For each (context, tokens) pair, the log-probs [tokens]."""
        return split_like(self.passes.logprobs(params, self.pack(pairs), temperature or 1), pairs)

    def play(
        self,
        params: Params,
        version: int,
        draws: Sequence[Draw],
        program: Program,
        sampling: Sampling,
        stream: tuple,
        should_stop: Callable[[], bool] = lambda: False,
        watch: Watch | None = None,
    ) -> list[Group]:
        """This process's share of the groups, not yet scored."""
        score = functools.partial(self.logprobs, params, temperature=sampling.temperature)
        with self.sampler.borrow(params, version):
            return Driver(self.model, self.sampler, program, sampling, stream).play(
                draws, score, should_stop, watch
            )
