"""The serving half of the troubled runs: limits, batches, flows, caches, `each`, `session.call` and `drain`.

The kernels keep their own books, and never ask the library who holds what.
"""

import asyncio
import contextvars
import itertools
from collections import defaultdict, deque
from contextlib import contextmanager

import cachetools

import asyncgert as ag
from tests.helpers import forever, settle

TICK = 1e-4  # the seconds of one turn, on the soak's own loop
RATE, BURST, BUFFER = 0.7 / TICK, 3, 2
HOLDERS = {"model": 1, "index": 2, "tenant:*": 2, "llm": 6, "summary": 3}
LIMITS = HOLDERS | {"llm": ag.Limit(HOLDERS["llm"], rate=RATE, burst=BURST, max_waiting=3)}
TOPICS, BAD_TOPIC = 24, 0

# Each rare fate and each variant needs other options, and so a graph of its own.
FATES = ["fine"] * 8 + ["fails", "fails once", "fails its batch", "breaks", "leaves"] + ["cancelled"] * 3
RARE_FATES = ["times out", "stalls", "deadlocks", "faults"]
VARIANTS = ["usual"] * 14 + ["one worker"] * 3 + ["threads"]
ERRORS = {"stalls": ag.StalledError, "deadlocks": ag.DeadlockError}

caller = contextvars.ContextVar("caller", default=None)


class Planted(Exception):
    pass


class Question:
    """Decides what goes wrong in one run, and sees what the run did."""

    def __init__(self, number, rng, fates=None):
        self.number = number
        self.fate = rng.choice(fates or (RARE_FATES if rng.random() < 0.08 else FATES))
        self.variant = self.fate if self.fate in RARE_FATES else rng.choice(VARIANTS)
        self.is_streamed = self.fate in ("leaves", "stalls") or rng.random() < 0.5
        self.tenant, self.topic, self.cost = rng.randrange(6), rng.randrange(TOPICS), rng.randint(1, BURST)
        self.length = rng.randrange(2 * BUFFER + 1, 8) if self.fate != "fine" else rng.randrange(8)
        self.turns = rng.randrange(60)
        self.acquired = self.released = self.open_generators = self.embeddings = self.attempts = 0
        self.asked_at = None  # no later than when it asks for the rated key
        self.is_over = False

    def __getitem__(self, name):
        return getattr(self, name)

    def touch(self):
        assert not self.is_over, "a kernel ran after its run had returned"
        assert self.acquired > self.released, "a kernel ran after its resource was released"

    def end(self):
        self.is_over = True
        assert self.acquired == self.released <= 1, "a resource was not released once, or a run was repeated"

    @property
    def found(self):
        return "nothing" if self.topic == BAD_TOPIC else f"about {self.topic}"

    @property
    def tokens(self):
        return (
            ["sorry"]
            if self.fate == "times out"
            else [(self.number, self.found, n) for n in range(self.length)]
        )


class Service:
    def __init__(self, session, rng):
        self.session, self.rng, self.loop = session, rng, asyncio.get_running_loop()
        self.holders = defaultdict(list)
        self.paid = deque(maxlen=12)  # (asked at, units) of the latest to get the rated key
        self.store = cachetools.LRUCache(TOPICS // 3)
        batched = {
            "keys": ["model"],
            "retry": ag.Retry(2, lambda error: type(error) is Planted, TICK, jitter=1),
        }
        self.embedders = {
            "usual": ag.Kernel(self.embed_later, batch=ag.Batch(6), **batched),
            "threads": ag.Kernel(self.embed, batch=ag.Batch(3, wait=5 * TICK), **batched),
            "faults": ag.Kernel(self.embed_on_device, batch=ag.Batch(2, wait=5 * TICK), **batched),
        }
        cache = ag.Cache(self.store, key=lambda question: question.topic, name="search")
        self.searcher = ag.Kernel(
            self.search, cache=cache, batch=ag.Batch(2), keys=["index"], fallback=nothing
        )

    async def load(self, variants=(*VARIANTS, *RARE_FATES)):
        self.executors = {
            name: await self.session.load(
                self.build(name), max_concurrency=1 if name == "one worker" else None
            )
            for name in dict.fromkeys(variants)
        }
        g = ag.GraphBuilder("ingest")
        question = self.guarded(g, g.feed("question"))
        self.ingester = await self.session.load(g.build({"out": g.call(self.ingest, question)}))
        return self

    def guarded(self, g, feed):
        question = g.call(acquire, feed)
        g.guard(question, release)
        return question

    def build(self, variant):
        g = ag.GraphBuilder(variant)
        question = self.guarded(g, feed := g.feed("question"))
        vector = g.call(self.embedders.get(variant, self.embedders["usual"]), question)
        found = g.call(self.note_time, question, g.call(self.searcher, question), vector)
        options = {
            "times out": {"timeout": 1e-9, "fallback": sorry, "retry": None},
            "stalls": {"max_pause": 3 * TICK},
            "deadlocks": {
                "keys": ["llm", g.format("tenant:{0.tenant}", feed), g.format("own:{0.number}", feed)]
            },
        }.get(variant, {})
        usual = {
            "keys": ["llm", g.format("tenant:{0.tenant}", feed)],
            "retry": ag.Retry(2, Planted, backoff=0),
            "cost": {"llm": feed["cost"]},
        }
        generate = self.generate if variant == "threads" else self.generate_later
        tokens = g.produce(generate, question, found, buffer=BUFFER, **usual | options)
        if variant == "threads":
            summary = g.call(list, g.produce(copied, tokens, buffer=1))
        elif variant == "deadlocks":
            summary = g.call(self.ask_for_own_key, tokens, feed)
        else:
            summary = g.call(self.summarise, tokens, keys=["summary"])
        return g.build({"token": tokens, "summary": summary, "vector": vector})

    # The books

    @contextmanager
    def holding(self, *keys):
        try:
            for key in keys:
                self.holders[key].append(None)
                assert len(self.holders[key]) <= HOLDERS.get(key, HOLDERS["tenant:*"]), (
                    "too many hold one key"
                )
            yield
        finally:
            for key in keys:
                self.holders[key].pop()

    def pay(self, question):
        """Units that were asked for after some moment, and are in use by now, were taken between the two."""
        self.paid.append((question.asked_at, question.cost))
        now, units = self.loop.time(), 0
        for asked_at, cost in sorted(self.paid, reverse=True):
            units += cost
            assert units <= BURST + RATE * (now - asked_at) + 1e-3, "a bucket was overdrawn"

    # Kernels

    def embed(self, questions):
        assert caller.get() is None, "a batch has a caller's context"
        with self.holding("model"):
            for question in questions:
                question.touch()
                question.embeddings += 1
            if any(each.fate == "fails its batch" and each.embeddings == 1 for each in questions):
                questions.reverse()
                raise Planted
            return [Planted(each.number) if each.fate == "fails" else -each.number for each in questions]

    async def embed_later(self, questions):
        with self.holding("model"):
            await settle(2)
        return self.embed(questions)

    async def embed_on_device(self, questions):
        def kernel():
            for question in questions:
                question.touch()
            raise Planted

        lease = await self.session.device.lease(streams=1)  # the batch's run gives it back
        lease.streams[0].launch(kernel)
        return self.embed(questions)

    async def search(self, questions):
        assert caller.get() is None, "a cached call has a caller's context"
        with self.holding("index"):
            await settle(3)
            for question in questions:
                question.touch()
        return [Planted() if each.topic == BAD_TOPIC else each.found for each in questions]

    async def note_time(self, question, found, vector):
        question.asked_at = self.loop.time()
        return found

    def generate(self, question, found):
        assert caller.get() is question, "a generator has another's context"
        question.attempts += 1
        question.open_generators += 1
        try:
            with self.holding("llm", f"tenant:{question.tenant}"):
                if question.fate == "fails once" and question.attempts == 1:
                    raise Planted(question.number)
                for index in range(question.length):
                    question.touch()
                    if question.fate == "breaks" and index == 3:
                        raise Planted(question.number)
                    yield question.number, found, index
        finally:
            question.open_generators -= 1

    async def generate_later(self, question, found):
        self.pay(question)
        if question.fate == "times out":
            await forever()
        tokens = self.generate(question, found)
        try:
            for token in tokens:
                yield token
                if token[-1] % 3 == 1:
                    await asyncio.sleep(0)
        finally:
            tokens.close()

    async def summarise(self, tokens):
        with self.holding("summary"):
            return [token async for token in tokens]

    async def ask_for_own_key(self, tokens, question):
        async with self.session.critical_section(f"own:{question.number}"):
            raise AssertionError("a reader got the key of a generator that was paused for it")

    async def ingest(self, question):
        found = await self.session.call(self.searcher, question)
        return found, await self.session.call(self.embedders["usual"], question)

    # Clients

    async def ask(self, question):
        caller.set(question)
        executor, options = self.executors[question.variant], {"priority": question.number % 2}
        if not question.is_streamed:
            return await executor.run({"question": question}, **options)
        outputs = {"token": []}
        async with executor.stream({"question": question}, **options) as stream:
            async for name, value in stream:
                if name != "token":
                    outputs[name] = value
                    continue
                assert value == question.tokens[len(outputs[name])], "it got another's token"
                outputs[name].append(value)
                if question.fate == "leaves":
                    return None
                while question.fate == "stalls" and not question.released:
                    await asyncio.sleep(TICK)
        return outputs

    async def answer(self, question, may_drain=False):
        """Returns the outcome, after checking that it is one that this question may have."""
        task = await maybe_cancelled(self.ask(question), question)
        try:
            outputs = await task
        except (Planted, ag.Error, asyncio.CancelledError) as error:
            check_error(error, question, may_drain)
            outcome = type(error).__name__
        else:
            assert question.fate not in ("fails", "breaks", "faults", *ERRORS)
            expected = {"token": question.tokens, "summary": question.tokens, "vector": -question.number}
            assert outputs == (None if question.fate == "leaves" else expected), "it got another's result"
            outcome = "streamed" if question.is_streamed else "answered"
        question.end()
        assert not question.open_generators, "a generator was not closed"
        return outcome

    async def job(self, numbers, may_drain=False):
        """An `each` over some of the numbers. Returns an outcome for each item that it read."""
        rng, read, yielded, limit = self.rng, [], [], self.rng.randint(1, 5)
        job = Question(0, rng, ["fine"] * 4 + ["breaks", "leaves", "cancelled"])

        def source():
            job.open_generators += 1
            try:
                for number in itertools.islice(numbers, 2 * job.length):
                    read.append(Question(number, rng, ["fine"] * 4 + ["fails", "fails its batch"]))
                    assert len(read) <= len(yielded) + limit, "the source was read too far ahead"
                    yield {"question": read[-1]}
                if job.fate == "breaks":
                    raise Planted(job.number)
            finally:
                job.open_generators -= 1

        async def slow_source():
            items = source()
            try:
                for feeds in items:
                    yield feeds
                    await asyncio.sleep(0)
            finally:
                items.close()

        async def work():
            async with self.ingester.each(
                slow_source() if job.is_streamed else source(), limit, True
            ) as results:
                async for feeds, outputs in results:
                    yielded.append(question := feeds["question"])
                    if isinstance(outputs, Exception):
                        check_error(outputs, question, may_drain, runs=2)
                    else:
                        assert question.fate != "fails"
                        assert outputs == {"out": (question.found, -question.number)}, (
                            "it got another's result"
                        )
                    if job.fate == "leaves" and len(yielded) == 3:
                        return

        try:
            await (await maybe_cancelled(work(), job))
            assert job.fate != "breaks"
        except (Planted, ag.StateError, asyncio.CancelledError) as error:
            check_error(error, job, may_drain, runs=0)
        for question in read:
            question.end()
        assert not job.open_generators, "a source was not closed"
        assert len(set(yielded)) == len(yielded), "an item came twice"
        assert job.fate in ("leaves", "cancelled") or set(yielded) == set(read), "an item was lost"
        return ["ingested"] * len(yielded) + ["left"] * (len(read) - len(yielded))

    def check_idle(self):
        stats = self.session.stats()
        assert stats.runs == 0 and not any(key.held or key.waiting for key in stats.keys.values())
        assert "nothing" not in self.store.values(), "a fallback's value was kept"


async def drained(numbers, rng):
    """A short, traced session, which is drained in the middle of its work. Returns the outcomes."""
    async with ag.Session(limits=LIMITS, threads=2, trace=(trace := ag.Trace())) as session:
        service = await Service(session, rng).load(VARIANTS)
        questions = [Question(number, rng, FATES) for number in itertools.islice(numbers, 10)]
        clients = asyncio.gather(
            service.job(numbers, True), *[service.answer(each, True) for each in questions]
        )
        await settle(rng.randrange(30))
        await session.drain(rng.choice([None, 0, 10 * TICK]))
        assert all(each.acquired == each.released for each in questions), "a run outlasted the drain"
        items, *outcomes = await clients
        service.check_idle()
    assert all(span.outcome != "unfinished" for span in trace.spans), "a span never ended"
    return items + outcomes


async def maybe_cancelled(work, question):
    task = asyncio.create_task(work)
    if question.fate == "cancelled":
        await settle(1 + question.turns)
        for _ in range(1 + question.turns % 3):
            task.cancel()
            await asyncio.sleep(0)
    return task


def check_error(error, question, may_drain, runs=1):
    """`runs` is how many runs it came out of, each of which names its own node."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("raised by")]
    if type(error) is Planted:
        assert question.fate in ("fails", "breaks") and error.args == (question.number,), (
            "it got another's error"
        )
        assert len(notes) == runs, notes
    elif type(error) is ag.OverloadedError:
        assert error.key == "llm" and not question.attempts, "a retry was refused"
    elif not (may_drain and type(error) is ag.StateError):
        expected = ERRORS | {"cancelled": asyncio.CancelledError, "faults": ag.DeviceError}
        if type(error) is not expected.get(question.fate):
            raise error
        assert len(notes) <= runs, notes


async def acquire(question):
    question.acquired += 1
    return question


async def release(question):
    await asyncio.sleep(0)
    question.touch()
    question.released += 1
    assert not question.open_generators, "a resource was released under its generator"


async def nothing(error, question):
    if type(error) is not Planted:
        raise error
    return "nothing"


async def sorry(error, question, found):
    if type(error) is not TimeoutError:
        raise error
    return ["sorry"]


def copied(tokens):
    yield from tokens
