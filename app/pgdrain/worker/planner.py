"""What the next exchange should claim, and when it should survey. No I/O happens here."""

import math
from collections import deque
from collections.abc import Iterable

from pgdrain.storage.exchange import Reply, Request, Take
from pgdrain.worker.kinds import Kind
from pgdrain.worker.options import Options
from pgdrain.worker.turns import shares

DRAIN_MARGIN = 1.0
"""A drain takes a kind of job while its timeout, and this much more, fits."""

_AHEAD = 0.03  # claim ahead what will start within this many seconds at the measured pace
_LARGEST_CLAIM = 1500
_QUICKEST_POLL = 0.01
_SLOW_SURVEY = 0.005
_LONG_TIMEOUT = 60.0


class Planner:
    def __init__(self, options: Options) -> None:
        self.kinds: dict[int, Kind] = {}
        self.horizon = -math.inf
        """When all jobs must have ended: the latest deadline of a drain, or never."""
        self.poll_at = 0.0
        """When to survey if no lane is known."""
        self.active_at = -math.inf
        self.ahead = 0
        self.lease_margin = 1.0
        """What a claim gets beyond its timeout, for the trip here and the wait for a slot."""
        self._options = options
        self._progress: deque[tuple[float, int]] = deque()
        self._surveyed_at = -math.inf
        self._survey_cost = 0.0
        self._surveying = False
        self._fell_short = False
        self._misses = 0
        self._rest_until = 0.0

    @property
    def held(self) -> int:
        return sum(kind.line.held for kind in self.kinds.values())

    def fits(self, kind: Kind, start: float) -> bool:
        return not kind.refused and start + kind.timeout + DRAIN_MARGIN <= self.horizon

    def measure(self, now: float, finished: int) -> None:
        progress = self._progress
        progress.append((now, finished))
        while len(progress) > 2 and progress[1][0] < now - 2 * _AHEAD:
            progress.popleft()
        since, before = progress[0]
        self.ahead = int((finished - before) * _AHEAD / max(now - since, _AHEAD))

    def demand(self, now: float, taken_slots: int) -> tuple[int, list[Kind]]:
        """How many jobs to ask for, and the kinds that are known to have some."""
        if now < self._rest_until:
            return 0, []
        fresh = now - self._surveyed_at < 0.05 + self._survey_interval + 3 * self._survey_cost
        ready = self._ready(now) if fresh else []
        # While a slow or limited kind waits, jobs claimed ahead would take every slot before it.
        ahead = self.ahead if all(kind.claims_ahead for kind in ready) else 0
        return self._options.concurrency + ahead - self.held - taken_slots, ready

    def plan(
        self, request: Request, now: float, wanted: int, ready: list[Kind], settling: bool
    ) -> None:
        """Add takes and a survey to a request, as far as they are called for."""
        if wanted <= 0 or self.horizon < now:
            return
        # A slow survey travels alone, while claims go on over the other connection.
        apart = self._survey_cost > _SLOW_SURVEY and self._options.own_connections > 1
        if ready and not (apart and self._survey_due(now, ready, settling)):
            kinds = {kind.line: kind for kind in ready}
            rooms = {kind.line: self._room(kind) for kind in ready}
            # Turns are one job long, and longer only where that is a matter of milliseconds.
            ahead = self.ahead if all(kind.claims_ahead for kind in ready) else 0
            for line, share in list(shares(rooms, min(wanted, _LARGEST_CLAIM), ahead // 4)):
                kind = kinds[line]
                lanes = line.take(share, 1 + ahead // 32)
                line.held += sum(quota for _, quota in lanes)
                lease = kind.timeout + self.lease_margin
                jammed = line.jammed and kind.keyed
                request.takes.append(
                    Take(kind.id, kind.policy, lanes, lease, kind.heartbeat, jammed)
                )

        if self._survey_due(now, ready, settling):
            self._surveying = True
            request.survey = [(k.id, k.policy, dict(k.line.turn)) for k in self.kinds.values()]
            jobs = self._options.concurrency + self.ahead
            request.most_lanes = min(max(jobs // max(len(ready), 1), 64), 2048)

    def learn(self, request: Request, reply: Reply | None, now: float) -> None:
        """Take in the answer to a request, or its failure."""
        self._surveying &= request.survey is None
        asked = 0
        for take in request.takes:
            quota = sum(quota for _, quota in take.lanes)
            self.kinds[take.kind].line.held -= quota
            asked += quota
        if reply is None:
            self._surveyed_at, self.poll_at = -math.inf, 0.0
            return

        if request.takes:
            for take, taken in zip(request.takes, reply.taken, strict=True):
                line = self.kinds[take.kind].line
                line.advance(take.lanes, taken)
                line.held += len(taken.ids)
            claimed = sum(len(taken.ids) for taken in reply.taken)
            self._fell_short = 2 * claimed < asked
            if claimed or any(taken.parked for taken in reply.taken):
                self._misses = 0
            else:
                # Someone else has the rows or the kind's lock. Do not spin on them.
                self._rest_until = now + min(0.001 * self._misses**2, 0.25)
                self._misses += 1

        # After a short claim, the lanes still known get their turn first. Otherwise a trickle of
        # urgent jobs would keep the others from slots that it does not need.
        postponed = self._fell_short and bool(request.takes) and bool(self._ready(now))
        if reply.survey is not None and not postponed:
            self._surveyed_at, self._survey_cost = now, reply.survey_seconds
            self._fell_short = False
            waits = []
            for kind in self.kinds.values():
                found = reply.survey.get(kind.id)
                kind.line.refresh(found, request.most_lanes)
                kind.refused = found.refused if found else kind.refused
                kind.due_at = None if not found or found.due_in is None else now + found.due_in
                if found and self.fits(kind, now):
                    waits += [wait for wait in (found.due_in, found.free_in) if wait is not None]
            self.poll_at = 0.0 if self._ready(now) else now + self._poll_delay(now, waits)

    def exhausted(self, reply: Reply, now: float) -> bool:
        """Whether a survey found nothing that could start, and nothing left to wake."""
        return reply.survey is not None and not any(
            found.lanes or min(found.due_in or 1, found.free_in or 1) < 0
            for kind_id, found in reply.survey.items()
            if self.fits(self.kinds[kind_id], now)
        )

    def next_look(self, now: float) -> float:
        """When there may be something to ask for, if nothing else happens first."""
        if self._rest_until > now:
            return self._rest_until
        return self.poll_at if self.poll_at > now else math.inf

    @property
    def _survey_interval(self) -> float:
        """Surveys get a twentieth of the time: often when they are cheap, as they usually are."""
        return min(20 * self._survey_cost, self._options.poll_interval)

    def _survey_due(self, now: float, ready: list[Kind], settling: bool) -> bool:
        if self._surveying:
            return False
        age = now - self._surveyed_at
        if not ready:
            return now >= self.poll_at or (settling and age > 3 * self._survey_cost)
        if any(kind.line.partial and kind.line.priority is None for kind in ready):
            return True
        return age >= self._survey_interval and not self._fell_short

    def _poll_delay(self, now: float, waits: Iterable[float]) -> float:
        """Quick after recent work, easing to the poll interval, and never past a known event."""
        easing = max(_QUICKEST_POLL, (now - self.active_at) / 10, 3 * self._survey_cost)
        return max(min(easing, self._options.poll_interval, *waits), 0.001)

    def _ready(self, now: float) -> list[Kind]:
        return [
            kind
            for kind in self.kinds.values()
            if kind.line.priority is not None and self.fits(kind, now) and self._room(kind) > 0
        ]

    def _room(self, kind: Kind) -> int:
        """A kind whose jobs may run for minutes leaves a tenth of the slots to the others."""
        slots = self._options.concurrency
        if kind.timeout <= _LONG_TIMEOUT or kind.claims_ahead or len(self.kinds) == 1 or slots == 1:
            return _LARGEST_CLAIM
        return slots - math.ceil(slots / 10) - kind.line.held
