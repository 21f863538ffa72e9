"""Small programs of records, waits and resets, and whether any interleaving of one hangs.

It tries every state, and knows nothing of happens-before, so it is a check on the checker's very rules.
"""

import random

from tests.ordering.programs import Call, Program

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
    # Each actor's list of (verb, bit, the other actor that it waits for, how far that one must have got).
    queues = {actor: [] for actor in ("host", *program.streams)}
    for call in program.calls:
        if call.verb == "synchronize":
            queues["host"].append(("follow", None, call.target, len(queues[call.target])))
        elif call.verb == "wait_stream":
            queues[call.target].append(("follow", None, "host", len(queues["host"])))
            queues[call.stream].append(("follow", None, call.target, len(queues[call.target])))
        else:
            queues[call.stream].append((call.verb, call.target, "host", len(queues["host"])))
    actors = list(queues)

    def moves(positions, bits):
        for index, actor in enumerate(actors):
            for verb, bit, other, needed in queues[actor][positions[index] : positions[index] + 1]:
                if positions[actors.index(other)] < needed or (verb == "wait" and bit not in bits):
                    continue
                clears = verb == "reset" or (verb == "wait" and bit != "flag")
                after = bits | {bit} if verb == "record" else bits - {bit} if clears else bits
                yield (*positions[:index], positions[index] + 1, *positions[index + 1 :]), after

    end, unseen, seen = tuple(map(len, queues.values())), [((0,) * len(actors), frozenset())], set()
    while unseen:
        state = unseen.pop()
        following = set(moves(*state))
        if not following and state[0] != end:
            return True
        unseen += following - seen
        seen |= following
    return False
