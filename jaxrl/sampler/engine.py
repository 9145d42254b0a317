"""The sampler: requests in, calls out, one device call for several tokens of every running request."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl import distributed
from jaxrl.episodes import Call, Finish, Ids
from jaxrl.errors import JaxrlError, if_out_of_memory
from jaxrl.layout import Layout
from jaxrl.models.decoder import Params
from jaxrl.models.families import Architecture
from jaxrl.profile import phase
from jaxrl.sampler.batches import Batcher, geometry_of
from jaxrl.sampler.device import Pools, programs
from jaxrl.sampler.pages import SCRATCH, Pages
from jaxrl.sampler.request import Request
from jaxrl.sampler.scheduler import Admission, Scheduler, Sequence, Span

_STOP_IDS = 8


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def decode_rows(rows: int) -> int:
    """The batch size that holds `rows`. Below 16 a step's time hardly changes, so fewer sizes are compiled."""
    return next((size for size in (1, 4, 16) if rows <= size), power_of_two(rows))


class Sampler:
    """Each replica has its pool and scheduler on the process of its first device."""

    def __init__(self, arch: Architecture, layout: Layout, to_text: Callable[[Ids], str]) -> None:
        self.arch, self.layout, self.to_text = arch, layout, to_text
        self.on = on = layout.sampler
        self.programs, self.geometry = programs(arch, on), geometry_of(layout)
        self.page_size = layout.page_size
        hosts = [[device.process_index for device in replica.flat] for replica in on.mesh.devices]
        self.owners = [processes[0] for processes in hosts]
        self.replicas = [r for r, owner in enumerate(self.owners) if owner == jax.process_index()]
        self._spans_hosts = any(len(set(processes)) > 1 for processes in hosts)
        self.params: Params = {}
        self.pools: Pools = []
        self.clear()
        self.usage: Counter[str] = Counter()  # tokens drawn, and the slots that full batches had for them
        self.seconds = 0.0  # spent in ticks

    def clear(self) -> None:
        """Forget every request and cached prefix."""
        layout = self.layout
        self.schedulers = {
            r: Scheduler(Pages(layout.pages, self.page_size), layout.rows, self.geometry.steps)
            for r in self.replicas
        }

    @contextlib.contextmanager
    def borrow(self, params: Params, version: int, keep_kv: bool = False) -> Iterator[None]:
        """Sample from `params` inside the block. Neither they nor cached prefixes outlive it.

        Unfinished requests do, with their tokens and log-probs. Without `keep_kv` they prefill again.
        """
        with self._explained():
            self.params, self.version = distributed.in_turn(self.programs.borrow(params)), version
            if self.pools:
                for scheduler in self.schedulers.values():
                    scheduler.outdate()
            else:
                unfinished = {r: scheduler.unfinished() for r, scheduler in self.schedulers.items()}
                self.clear()
                for r, sequences in unfinished.items():
                    self.schedulers[r].waiting.extend(sequences)
                self.pools = self.programs.new_pools(self.layout.pages + 1, self.page_size)
        try:
            yield
        finally:
            self.params, self.pools = {}, self.pools if keep_kv else []

    def loads(self) -> dict[int, int]:
        """The unfinished requests of each of this process's replicas."""
        return {r: len(s.running) + len(s.waiting) for r, s in self.schedulers.items()}

    @property
    def busy(self) -> bool:
        return any(self.loads().values())

    def in_flight(self) -> dict[Request, Ids]:
        """What each unfinished request has drawn so far."""
        sequences = (sequence for s in self.schedulers.values() for sequence in s.unfinished())
        return {sequence.request: sequence.tokens[sequence.start :] for sequence in sequences}

    def submit(self, request: Request, replica: int) -> None:
        length, room = len(request.context) + request.limit, self.layout.pages * self.page_size
        if length > room:
            raise JaxrlError(
                f"A request may reach {length} tokens, but the KV pool holds {room}. Raise sampler.pool_tokens."
            )
        self.schedulers[replica].waiting.append(Sequence(request))

    def cancel(self, requests: Collection[Request]) -> None:
        for scheduler in self.schedulers.values() if requests else ():
            for sequence in [s for s in scheduler.running if s.request in requests]:
                scheduler.retire(sequence)
            scheduler.waiting = deque(s for s in scheduler.waiting if s.request not in requests)

    def tick(self) -> list[tuple[Request, Call]]:
        """Admit, prefill, and decode a few tokens. All processes tick together; idle replicas run padding."""
        began = time.perf_counter()
        with self._explained():
            finished = self._tick()
        self.seconds += time.perf_counter() - began
        return finished

    def _explained(self) -> contextlib.AbstractContextManager:
        tokens, rows = self.layout.pages * self.page_size, self.layout.rows
        return if_out_of_memory(
            "sampling", f"Lower sampler.pool_tokens from {tokens} or sampler.rows from {rows}."
        )

    def _tick(self) -> list[tuple[Request, Call]]:
        admissions = {r: scheduler.schedule() for r, scheduler in self.schedulers.items()}
        running = {
            r: sorted(s.running, key=lambda sequence: sequence.table) for r, s in self.schedulers.items()
        }
        everyone = [sequence for sequences in running.values() for sequence in sequences]
        needs = [
            [sum(span.stop - span.start for span in a.prefill) for a in admissions.values()],
            [len(a.copies) for a in admissions.values()],
            [len(sequences) for sequences in running.values()],
            [_STOP_IDS, *(len(s.request.sampling.stop_ids) for s in everyone)],
            [self.layout.longest, *(s.length + s.remaining for s in everyone)],
        ]
        tokens, copies, rows, stops, longest = distributed.agree([max(need, default=0) for need in needs])
        usual = self.layout.longest  # a longer request doubles the page list, so few sizes compile
        max_pages = -(-usual // self.page_size) * power_of_two(-(-longest // usual))
        batcher = Batcher(self.geometry, self.arch.windows, self.page_size, self.layout.rows, max_pages)

        with phase("prefill"):
            self._prefill(batcher, admissions, tokens)
        if copies:
            padding = [(SCRATCH, SCRATCH)] * self.layout.rows
            pairs = {
                r: np.array((a.copies + padding)[: len(padding)], np.int32) for r, a in admissions.items()
            }
            self.pools = self.programs.copy_pages(self.pools, self._put(pairs))
        batch = {r: batcher.decode(s, decode_rows(rows), power_of_two(stops)) for r, s in running.items()}
        with phase("decode"):
            self.pools, drawn = distributed.in_turn(
                self.programs.decode(self.pools, self.params, self._put(batch))
            )
            local = [{shard.index[0].start or 0: shard.data for shard in x.addressable_shards} for x in drawn]
            results = {r: [np.asarray(x[r])[0] for x in local] for r in running}
        counts = np.array([result[0] for result in results.values()], int)  # [replicas, T]
        (steps,) = distributed.agree([counts.max(initial=0)])
        self.usage.update(tokens=int(counts.sum()), slots=steps * len(counts) * self.layout.rows)
        return [
            finished
            for r, sequences in running.items()
            for finished in self._record(self.schedulers[r], sequences, *results[r])
        ]

    def _put(self, records: dict[int, Any]) -> Any:
        if self._spans_hosts:
            records = {r: record for part in distributed.gather(records) for r, record in part.items()}
        unread = next(iter(records.values()))  # stands in for the replicas of other hosts
        return self.on.put_rows([records.get(r, unread) for r in range(self.on.rows)])

    def _prefill(self, batcher: Batcher, admissions: dict[int, Admission], tokens: int) -> None:
        lengths = self.geometry.prefill_lengths
        while tokens > 0:
            length = next((n for n in lengths if tokens <= n), lengths[-1])
            batch = {r: batcher.prefill(_take(a.prefill, length), length) for r, a in admissions.items()}
            self.pools = distributed.in_turn(self.programs.prefill(self.pools, self.params, self._put(batch)))
            tokens -= length

    def _record(
        self, scheduler: Scheduler, sequences: list[Sequence], counts: Ids, tokens: Ids, logprobs: np.ndarray
    ) -> Iterator[tuple[Request, Call]]:
        for sequence, count, new, logprob in zip(sequences, counts, tokens, logprobs, strict=False):
            if not np.isfinite(logprob[:count]).all():
                raise JaxrlError("The model's logits are not finite. If it diverged, lower optimizer.lr.")
            sequence.extend(new[:count], logprob[:count], self.version)
            if finish := self._finish(sequence, int(count)):
                scheduler.retire(sequence)
                yield sequence.request, sequence.to_call(finish)

    def _finish(self, sequence: Sequence, new: int) -> Finish | None:
        """Why the sequence ends, if it does. It is cut after the token that completes a stop string."""
        sampling = sequence.request.sampling
        if sampling.stop:
            # A token is at least a byte long, so this many tokens back covers any string that ends in the new.
            reach = new + max(len(text.encode()) for text in sampling.stop)
            first = max(sequence.start, sequence.length - reach)

            def stopped(length: int) -> bool:
                text = self.to_text(sequence.tokens[first:length])
                return any(stop in text for stop in sampling.stop)

            if stopped(sequence.length):
                sequence.length = next(filter(stopped, range(sequence.length - new + 1, sequence.length + 1)))
                return "stop"
        if sequence.tokens[-1] in sampling.stop_ids:
            return "stop"
        return None if sequence.remaining else "length"


def _take(spans: list[Span], tokens: int) -> list[Span]:
    """Remove the first `tokens` positions from `spans`, so a shared page is filled before or as it is read."""
    taken = []
    while spans and tokens:
        span = spans.pop(0)
        stop = min(span.stop, span.start + tokens)
        if stop < span.stop:
            spans.insert(0, span._replace(start=stop))
        taken.append(span._replace(stop=stop))
        tokens -= stop - span.start
    return sorted(taken, key=lambda span: span.sequence.table)
