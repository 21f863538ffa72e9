"""Whether any interleaving of a program hangs, and small programs of records, waits and resets to ask it of.

It tries every state, and knows nothing of happens-before, so it is a check on the checker's very rules.
A collective is a rendezvous: a rank arrives, and may leave once all the others have arrived.
"""

import random
from typing import NamedTuple

from tests.ordering.meetings import Meetings
from tests.ordering.programs import Call, Program, device_of, is_bit, ordered_with

STREAMS = ("default", "a", "b", "c")


def random_program(seed, bit):
    """Rounds in which `bit` is recorded and waited for, with random order between the streams."""
    rng, calls = random.Random(seed), []
    care = rng.choice([0.3, 0.6, 0.9])

    def perhaps_order(stream, others):
        for other in others:
            if other != stream and rng.random() < care:
                by_host = rng.random() < 0.2
                calls.append(
                    Call("synchronize", None, other) if by_host else Call("wait_stream", stream, other)
                )

    clearers = []
    for _ in range(rng.randint(1, 3)):
        recorder = rng.choice(STREAMS)
        perhaps_order(recorder, clearers)
        calls.append(Call("record", recorder, bit))
        waiters = rng.sample(STREAMS, rng.randint(1, 2) if bit == "flag" else 1)
        for waiter in waiters:
            perhaps_order(waiter, clearers if rng.random() < 0.5 else ())
            calls.append(Call("wait", waiter, bit))
        clearers = waiters
        if bit == "flag" and rng.random() < 0.9:
            clearers = [rng.choice([*waiters, rng.choice(STREAMS)])]
            perhaps_order(clearers[0], waiters)
            calls.insert(len(calls) - (rng.random() < 0.2), Call("reset", clearers[0], bit))
    return Program(calls, STREAMS)


def can_hang(program):
    return bool(hangs(program))


def hangs(program):
    """For each state in which nothing can move: the call that the host is stuck at, or None for the close."""
    queues = _queues(program)
    actors = list(queues)
    place = {step.name: (i, n) for i, actor in enumerate(actors) for n, step in enumerate(queues[actor])}

    def is_done(name, positions):
        return name is None or (name in place and positions[place[name][0]] > place[name][1])

    def moves(positions, bits):
        found = []
        for index, actor in enumerate(actors):
            for _, needs, verb, bit in queues[actor][positions[index] : positions[index] + 1]:
                if (verb == "wait" and bit not in bits) or not all(is_done(n, positions) for n in needs):
                    continue
                clears = verb == "reset" or (verb == "wait" and bit != "flag")
                after = bits | {bit} if verb == "record" else bits - {bit} if clears else bits
                found.append(((*positions[:index], positions[index] + 1, *positions[index + 1 :]), after))
                if bit is None:  # it stays possible and stops no other, so every order leads to the same
                    return found[-1:]
        return found

    end, unseen, seen = tuple(map(len, queues.values())), [((0,) * len(actors), frozenset())], set()
    stuck_at = set()
    while unseen:
        positions, _ = state = unseen.pop()
        following = set(moves(*state))
        if not following and positions != end:
            stuck_at.add(queues["host"][positions[0]].name if positions[0] < end[0] else None)
        unseen += following - seen
        seen |= following
    return stuck_at


class Step(NamedTuple):
    name: object
    needs: list  # the names of the steps that must be done first. One that is in no queue never is.
    verb: str | None = None  # what it does to `bit`
    bit: str | None = None


def _queues(program):
    """The steps of the host and of each stream."""
    queues, meetings = {actor: [] for actor in ("host", *program.streams)}, Meetings(program)
    last, recorded, last_part, made_after = {}, {}, {}, {}

    def add(actor, name, needs, *on_bit):
        earlier = ["host", *ordered_with(program, actor)]
        queues[actor].append(Step(name, [*needs, *map(last.get, earlier)], *on_bit))
        last[actor] = name
        return name

    leaving = {}
    for call in program.calls:
        verb, stream, target = call.verb, call.stream, call.target
        made_after[call] = last.get("host")
        if verb == "synchronize" and target.startswith("device"):
            add("host", call, [last.get(s) for s in program.streams if device_of(s) == device_of(target)])
        elif verb == "synchronize":
            add("host", call, [last.get(target), recorded.get(target)])
        elif verb == "wait_stream":
            add(stream, call, [add(target, (call, "record"), [])])
        elif verb in ("record", "wait", "reset") and is_bit(target):
            add(stream, call, [], verb, target)
        elif verb == "record":
            recorded[target] = add(stream, call, [])
        elif verb == "wait":
            add(stream, call, [recorded.get(target)])
        elif verb == "collective":
            rank = target, device_of(stream)
            add(stream, (call, "arrive"), [last_part.get(rank)])
            last_part[rank] = add(stream, call, [])
            leaving[call] = queues[stream][-1].needs
        elif verb in ("launch", "copy", "replay", "end_replay"):
            add(stream, call, [])
    for meeting in meetings.all:
        calls = meeting.calls
        if not meeting.is_complete:
            needs = ["a call that is never made"]
        elif meeting.is_mismatched:  # which fails it for all, as soon as the last of them is made
            needs = [made_after[call] for call in calls]
        else:
            needs = [(call, "arrive") for call in calls]
        for call in calls:
            leaving[call] += needs
    return queues
