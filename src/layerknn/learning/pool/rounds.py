"""Fills the queue with a pool's next inputs, until its labels are proved.

A round is one transaction of the journal, which follows `learn`'s commit of the rows. Whether one
is due depends on the journal alone, so after a crash the next `learn` makes it.

The first round has typical inputs, from the middles of clusters. The next ones teach, while an
answer saves more work than it costs. Then an attempt at the proof begins, in which doubtful inputs
have a higher chance of being drawn. If better guesses would save work, another attempt follows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from layerknn.core import outputs
from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED, UNREACHED, Observation, concatenate, were_asked
from layerknn.core.progress import progress
from layerknn.detector import cascade, estimates
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.lessons import MOST
from layerknn.detector.model import EvidenceModel
from layerknn.detector.policy import Policy
from layerknn.detector.reliability import Reliability
from layerknn.detector.scorer import Scorer
from layerknn.journal import payloads, pool
from layerknn.journal.journal import Journal
from layerknn.journal.pool import Offer, Stage
from layerknn.journal.translation import SUGGESTIONS
from layerknn.learning import learn as learning
from layerknn.learning.cursor import LearnCursor, blocks
from layerknn.learning.learn import MOST_USUAL, LearnResult, stored_detector
from layerknn.learning.pool import proof, strategy
from layerknn.learning.pool.inputs import PoolInputs
from layerknn.learning.pool.standing import Progress, Standing
from layerknn.learning.pool.strategy import Plan
from layerknn.repository import Repository
from layerknn.search.directions import MAX_WIDTH, directions_of
from layerknn.search.options import SearchOptions
from layerknn.store import attachments, folder

K = 20
# A round has so many items, or else this share of the answers so far.
ROUND, _GROWTH, MOST_ROUND = 100, 0.1, 1_000
_FIRST_PER_CLASS, _LEAST_FIRST, _LEAST_ROUND = 3, 60, 20
# Of a larger pool, a round rates so many random inputs, and so many that were doubtful before.
_RANDOM, _DOUBTFUL = 4_000, 2_000
# A round asks for this share of the draws that are likely to be needed, since fewer may do.
_DRAWN_AT_ONCE = 0.5
# While the proof waits only for late answers, which may never come, a few more draws go on.
_LEAST_LACKING = 0.1
# A second model's worth is told from so many answers at least. It is then asked about the inputs
# whose doubt is so many times the cost of a call, since most replies change nothing.
_TRIED, _DOUBT_PER_COST = 200, 3

AskAbout = Callable[[PoolInputs, np.ndarray, NeighborTable], np.ndarray]
"""A second model's replies about some rows of the inputs, which have these neighbours."""


@dataclass(frozen=True)
class PoolResult(LearnResult):
    """What `learn` did while a pool was being labelled, and the `pool`'s progress afterwards."""

    pool: Progress | None = None

    def __str__(self) -> str:
        return str(self.pool)


def learn(
    repository: Repository, journal: Journal, search: SearchOptions, ask: AskAbout | None = None
) -> LearnResult:
    """Learns from the answers and then, if the run has a pool, goes on to its next round."""
    result = learning.learn(repository, journal, search)
    before = Standing.of(repository, journal)
    if before is None or (before.proven and not before.due):
        return result
    moved = advance(repository, journal, search, ask)
    facts = vars(result) | {"changed": result.changed or moved}
    return PoolResult(**facts, pool=Standing.required(repository, journal).progress)


def advance(
    repository: Repository, journal: Journal, search: SearchOptions, ask: AskAbout | None = None
) -> bool:
    """Makes the next round or closes the pool, and tells whether either was due."""
    # Under the writers' lock, no other round and no erasure comes in between.
    with folder.locked(repository.path):
        repository._check_current()
        standing = Standing.required(repository, journal)
        if not standing.due:
            return False
        moved = not standing.proven and Round(standing, journal, search, ask).queue()
        if (standing := Standing.required(repository, journal)).proven:
            Round(standing, journal, search).close()
        return moved or standing.proven


@dataclass(frozen=True, eq=False)
class Selection:
    """The inputs of one round. The last `len(chances)` were drawn."""

    stage: Stage
    rows: np.ndarray
    chances: np.ndarray = field(default_factory=lambda: np.empty(0))
    stake: float = 0.0


@dataclass(frozen=True, eq=False)
class Round:
    """The work between two rounds of answers. `rows` are those of the pool's inputs."""

    standing: Standing
    journal: Journal
    search: SearchOptions
    ask: AskAbout | None = None

    def queue(self) -> bool:
        """Queues the next inputs. False if it takes the answers to earlier ones instead."""
        standing, asked = self.standing, self.standing.asked
        choice = self._chosen()
        stage = replace(choice.stage, round=standing.stage.round + 1, closed=False)
        # Those that left the queue when the work was done, before an answer was changed.
        back = ~asked["queued"] & (standing.rows >= 0)
        # They come last, since more classes may be added while there is much to learn.
        again = [] if len(choice.rows) else asked["number"][standing.outdated].tolist()
        if not (len(choice.rows) or back.any() or again):
            stage = replace(stage, round=standing.stage.round)
        new = np.zeros(len(choice.rows), pool.QUESTION)
        new["position"] = standing.inputs.positions[choice.rows]
        new["round"], new["classes"], new["attempt"] = stage.round, standing.named, stage.attempt
        new["doubt"], drawn = self._guesses["doubt"][new["position"]], len(choice.chances)
        new["chance"][len(new) - drawn :] = choice.chances
        new["stake"][len(new) - drawn :] = choice.stake
        rows = np.append(standing.rows[back], choice.rows)
        offer = self._offer(rows) if len(rows) else None
        self._keep(self._detector)
        with pool.writing(self.journal) as writing:
            writing.keep(stage, self._guesses)
            # An erasure may have met these inputs just before they were queued.
            writing.withdraw(asked["number"][asked["queued"] & (standing.rows < 0)].tolist())
            numbers = asked["number"][back].tolist() + writing.add(new)
            if offer:
                writing.queue(numbers, offer)
            if again:
                writing.ask_again(again, stage)
        return stage.round > standing.stage.round

    def close(self) -> None:
        """Gives the run the detector for new inputs, and empties the queue."""
        standing = self.standing
        self._keep(self._detector and self._with_budget(self._detector))
        with pool.writing(self.journal) as writing:
            writing.keep(replace(standing.stage, foreseen=0, closed=True), standing.guesses)
            writing.withdraw(standing.asked["number"][~standing.answered].tolist())

    def _chosen(self) -> Selection:
        standing, stage, unasked = self.standing, self.standing.stage, self.standing.unasked
        inputs, count = standing.inputs, len(standing.unasked)
        unreadable, readable = (unasked[inputs.readable[unasked] == x] for x in (False, True))
        if self._detector is None or not len(readable):
            return self._first(readable, unreadable)
        random = self._random.permutation(readable)
        earlier = self._guesses["doubt"][inputs.positions[random[_RANDOM:]]]
        rated = np.append(random[:_RANDOM], random[_RANDOM:][np.argsort(-earlier)[:_DOUBTFUL]])
        fair = len(rated) if len(rated) == len(readable) else _RANDOM
        shares, positions = np.concatenate(list(self._shares(rated))), inputs.positions[rated]
        # However many are waiting now, people will have to answer all but some of them.
        waiting = standing.waiting - int((standing.outdated | standing.late).sum())
        spare = standing.budget - min(waiting, standing.budget // 2)

        def planned(doubts: np.ndarray, lacking: float) -> Plan:
            return strategy.cheapest(standing.corrected(doubts[:fair]), count, spare, lacking)

        doubts = 1 - shares.max(axis=1)
        plan, going_on = planned(doubts, standing.needed(stage.attempt + 1)), False
        if standing.attempting:
            doubts = 1 - _shares_of(shares, self._guesses["label"][positions])
            found = standing.outlook.evidence(standing.budget + 1)
            own = planned(doubts, max(standing.needed(stage.attempt) - found, _LEAST_LACKING))
            if going_on := own.work <= plan.work:
                plan = own
        self._guesses["doubt"][positions] = doubts
        if len(unreadable) or (not going_on and plan.picks >= self._size / 4):
            size = min(max(plan.picks, _LEAST_ROUND), self._size)
            known, labels = self._known
            parts = self._directions(rated), shares, self._directions(known), labels
            rows = np.append(rated[strategy.instructive(*parts, size)], unreadable[:MOST_ROUND])
            return Selection(replace(stage, foreseen=max(plan.work - size, 0)), rows)
        if standing.outdated.any() or waiting > standing.budget // 2:
            return Selection(replace(stage, foreseen=0), unasked[:0])
        return self._proving(stage if going_on else self._attempt(rated, shares), plan)

    def _first(self, readable: np.ndarray, unreadable: np.ndarray) -> Selection:
        """Typical inputs, while there are too few answers for a detector."""
        repository = self.standing.repository
        wanted = _FIRST_PER_CLASS * repository._classes.count - len(repository)
        size = min(max(wanted, _LEAST_FIRST), MOST_ROUND)
        rows = self._random.permutation(readable)[: _RANDOM + _DOUBTFUL]
        rows = rows[strategy.typical(self._directions(rows), size)] if len(rows) else rows
        rows = np.append(rows, unreadable[:MOST_ROUND])
        foreseen = None if len(rows) < len(self.standing.unasked) else 0
        return Selection(replace(self.standing.stage, foreseen=foreseen), rows)

    def _attempt(self, rated: np.ndarray, shares: np.ndarray) -> Stage:
        """Fixes a guess for every input. Some have been `rated` already."""
        standing, inputs = self.standing, self.standing.inputs
        # An answer may yet be taken back, so its input has a guess too.
        self._guesses["label"], self._guesses["doubt"] = UNKNOWN, 1
        given = standing.asked[standing.answered]
        self._guesses["label"][given["position"]] = given["label"]
        rest = np.setdiff1d(np.flatnonzero(inputs.readable), standing.rows[standing.answered])
        rest, start = np.setdiff1d(rest, rated), 0
        positions = inputs.positions[np.append(rated, rest)]
        with progress("Labelling", len(positions)) as bar:
            for part in (x for some in ([shares], self._shares(rest)) for x in some):
                places = positions[start : (start := start + len(part))]
                self._guesses["label"][places] = _best(part)
                self._guesses["doubt"][places] = 1 - part.max(axis=1)
                bar.update(len(part))
        stage, classes = standing.stage, standing.repository._classes.count
        return replace(stage, attempt=stage.attempt + 1, named=standing.named, classes=classes)

    def _proving(self, stage: Stage, plan: Plan) -> Selection:
        """The most doubtful guesses and, if those leave room, draws from the others."""
        unasked = self.standing.unasked
        positions = self.standing.inputs.positions[unasked]
        doubts = self.standing.corrected(self._guesses["doubt"][positions])
        picked, others = np.split(np.argsort(-doubts, kind="stable"), [min(plan.picks, self._size)])
        count = min(max(round(_DRAWN_AT_ONCE * plan.draws), _LEAST_ROUND), self._size // 2)
        if len(picked) < plan.picks or not plan.draws or not len(others):
            return Selection(replace(stage, foreseen=plan.work - len(picked)), unasked[picked])
        drawn, chances, stake = proof.draw(doubts[others], count, plan.boldness, self._random)
        rows = unasked[np.append(picked, others[drawn])]
        stage = replace(stage, foreseen=max(plan.work - len(rows), 0))
        return Selection(stage, rows, chances, stake)

    @cached_property
    def _size(self) -> int:
        return min(max(ROUND, int(_GROWTH * self.standing.answered.sum())), MOST_ROUND)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.standing.inputs.terms.seed, self.standing.stage.round])

    @cached_property
    def _guesses(self) -> np.ndarray:
        """Those that this round will store."""
        return self.standing.guesses.copy()

    @cached_property
    def _stored(self) -> np.ndarray:
        """For each input, its position in the run's repository, or −1."""
        standing, repository = self.standing, self.standing.repository
        cursor = LearnCursor.of(repository, self.journal.identity(create=False))
        numbers = standing.asked["number"]
        learnt = np.isin(numbers, cursor.numbers(repository.ids)) & (standing.rows >= 0)
        places, ids = np.full(len(standing.inputs), -1), repository.ids
        if learnt.any():
            row_ids = cursor.row_ids(numbers[learnt].tolist(), ids)
            places[standing.rows[learnt]] = repository._positions(row_ids)
        return places

    @cached_property
    def _known(self) -> tuple[np.ndarray, np.ndarray]:
        """Some inputs that have become rows, and their labels."""
        rows = np.sort(self._random.permutation(np.flatnonzero(self._stored >= 0))[:MOST])
        return rows, self.standing.repository.labels[self._stored[rows]]

    @cached_property
    def _lessons(self) -> Observation:
        rows, labels = self._known
        return replace(self._observed(rows, stored=True), labels=labels)

    @cached_property
    def _detector(self) -> Detector | None:
        """Fitted on the answers, each left out of its own search, if there are enough."""
        if (self._known[1] != UNKNOWN).sum() <= K:
            return None
        return Detector._fit(self._lessons, "evidence")

    @cached_property
    def _scorer(self) -> Scorer:
        """The detector's, with a second model's reliability if it has replied about any answers."""
        assert self._detector is not None
        scorer, rows = self._detector._scorer, self._known[0]
        lessons = self._replied(self._lessons, rows, np.zeros(len(rows), bool))
        untried = ~were_asked(lessons.reply_codes)
        untried &= untried.cumsum() <= _TRIED - (~untried).sum()
        lessons = self._replied(lessons, rows, untried)
        if not len(tried := lessons[were_asked(lessons.reply_codes)]):
            return scorer
        unknown, ones = Reliability.untried("", scorer.forecasts), np.ones(len(tried))
        return replace(
            scorer, reliability=unknown.taught(cascade._replies(scorer, tried), ones, ones)
        )

    def _replied(self, found: Observation, rows: np.ndarray, wanted: np.ndarray) -> Observation:
        """With the replies so far, after asking about those `wanted` that have none."""
        inputs, replies = self.standing.inputs, self._guesses["reply"]
        places = inputs.positions[rows]
        new = wanted & inputs.readable[rows] & np.isin(replies[places], (UNASKED, UNREACHED))
        if self.ask and new.any():
            replies[places[new]] = self.ask(inputs, rows[new], found.table[new])
        return replace(found, replies=replies[places].astype(np.int64))

    def _rated(self, found: Observation, rows: np.ndarray) -> np.ndarray:
        """Each class's probability and then that of `UNKNOWN`, with replies where those pay."""

        def shares(observation: Observation) -> np.ndarray:
            return np.concatenate(
                [x.shares.astype(np.float32) for _, x in self._scorer.rated(observation)]
            )

        unaided, reliability = shares(found), self._scorer.reliability
        if reliability is None or not reliability.knows:
            return unaided
        wanted = 1 - unaided.max(axis=1) >= _DOUBT_PER_COST * self.standing.inputs.terms.ask_cost
        return shares(self._replied(found, rows, wanted))

    def _with_budget(self, detector: Detector) -> Detector:
        """For new inputs. People have labelled hard ones, so the whole pool says what is usual."""
        standing, terms = self.standing, self.standing.inputs.terms
        rows = self._random.permutation(np.flatnonzero(standing.inputs.readable))[:MOST_USUAL]
        labels = standing.guesses["label"][standing.inputs.positions].astype(np.int64)
        labels[standing.rows[standing.answered]] = standing.asked["label"][standing.answered]
        parts = [(rows[(self._stored[rows] >= 0) == x], x) for x in (True, False)]
        usual = concatenate(
            [replace(self._observed(x, y), labels=labels[x]) for x, y in parts if len(x)]
        )
        scorer = detector._scorer
        assert isinstance(scorer.model, EvidenceModel)
        scorer = replace(scorer, model=scorer.model.with_caution(self._lessons, usual))
        asked = Guarantees(
            max_risk=terms.max_risk,
            confidence_level=terms.confidence_level,
            answer="corrected",
            ask_cost=terms.ask_cost,
        )
        return Detector(*estimates.revised(scorer, Policy(asked=asked), usual, None))

    def _keep(self, detector: Detector | None) -> None:
        """Saves it, unless the run has one with guarantees, which `learn` keeps up to date."""
        repository = self.standing.repository
        if detector and not ((old := stored_detector(repository)) and old._policy.asked):
            detector.save(repository.path / attachments.DETECTOR)

    def _observed(self, rows: np.ndarray, stored: bool = False) -> Observation:
        repository, inputs = self.standing.repository, self.standing.inputs
        if stored:
            k = min(K, len(repository) - 1)
            table = repository._leave_one_out(k, self._stored[rows], self.search, True)
        else:
            k = min(K, len(repository))
            table = repository._search(inputs.vectors(rows), k, self.search, True)
        found = inputs.outputs(rows)
        return replace(Observation.of(table, found["outputs"]), views=found.get("views"))

    def _shares(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """What `_rated` gives, for some of `rows` at a time."""
        for block in map(np.array, blocks(rows.tolist(), self.standing.repository)):
            yield self._rated(self._observed(block), block)

    def _directions(self, rows: np.ndarray) -> np.ndarray:
        """Unit vectors from the middle of the pool, in the layer that tells what an input is."""
        store, found = self.standing.inputs.store, []
        narrow = min(len(self._middle), MAX_WIDTH)
        for block in blocks(rows.tolist(), store):
            found.append(directions_of(store._vectors(self._layer, block), self._middle, narrow))
        return np.concatenate(found, dtype=np.float32)

    @property
    def _layer(self) -> str:
        return payloads.telling(self.standing.repository.layers, self.journal.encoded)

    @cached_property
    def _middle(self) -> np.ndarray:
        inputs = self.standing.inputs
        rows = np.random.default_rng(0).permutation(np.flatnonzero(inputs.readable))
        some = next(blocks(rows.tolist(), inputs.store))
        return inputs.store._vectors(self._layer, some).mean(axis=0)

    def _offer(self, rows: np.ndarray) -> Offer:
        repository, inputs = self.standing.repository, self.standing.inputs
        found, table, merits = inputs.outputs(rows), None, np.empty((len(rows), 0))
        if len(repository):
            observation = self._observed(rows)
            table, merits = observation.table, observation.outputs.log_probabilities
            if self._detector:
                merits = self._rated(observation, rows)[:, :-1]
        elif inputs.terms.width:
            read = outputs.read(found["outputs"], len(rows))
            merits = read.in_classes(repository._classes).log_probabilities
        likeliest = np.argsort(-merits, axis=1, kind="stable")[:, :SUGGESTIONS]
        originals, problems = zip(*inputs.originals(rows), strict=True)
        ids = inputs.store.ids[rows].tolist()
        return Offer(ids, originals, problems, inputs.vectors(rows), found, likeliest, table)


def _best(shares: np.ndarray) -> np.ndarray:
    best = shares.argmax(axis=1)
    return np.where(best == shares.shape[1] - 1, UNKNOWN, best)


def _shares_of(shares: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return shares[np.arange(len(labels)), np.where(labels == UNKNOWN, -1, labels)]
