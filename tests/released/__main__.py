"""`python -m tests.released COMMIT`, run at a release, saves what later ones must still read."""

import asyncio
import json
import random
import sys
from pathlib import Path

import asyncgert as ag
from asyncgert.explorer.harness import Harness
from asyncgert.explorer.strategies import Priorities, Uniform
from tests.released.scenarios import SCENARIOS, contents, logged, outcome
from tests.trace.support import everything


def schedules_of(program):
    """The shrunk ones that users keep, and long ones, which notice any change in the choices on offer."""
    scenario, _ = logged(program)
    for profile in "ascend", "cuda":
        if profile == "cuda" and program.__name__ == "device_signals":  # CUDA has no flags or notifies
            continue
        yield from (finding.schedule for finding in ag.explore(scenario, profile=profile).findings)
        for rng in map(random.Random, range(6 if profile == "ascend" else 1)):
            for strategy in Uniform(rng), Priorities(rng, 40):
                yield str(Harness(scenario, profile, 200_000).run(strategy).schedule)


def save(path, data):
    text = json.dumps(data, indent=1, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


folder = Path(__file__).parent / sys.argv[1]
folder.mkdir()
save(
    folder / "schedules.json",
    {each.__name__: {text: outcome(each, text) for text in schedules_of(each)} for each in SCENARIOS},
)
asyncio.run(everything()).save(folder / "trace.json")
# It names lines of this checkout, whose place on the machine is nobody's business.
text = (folder / "trace.json").read_text(encoding="utf-8").replace(f"{Path.cwd()}/", "")
(folder / "trace.json").write_text(text, encoding="utf-8")
save(folder / "trace-contents.json", contents(ag.Trace.load(folder / "trace.json")))
