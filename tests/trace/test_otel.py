import asyncio
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode, get_current_span

import asyncgert as ag
from tests.helpers import fail, forever, identity, in_virtual_time, run_once, settle


@pytest.fixture
def exported():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exported):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exported))
    return provider


async def test_spans_nest_under_each_callers_own(provider, exported, caplog):
    tracer = provider.get_tracer("app")

    async def query():
        with tracer.start_as_current_span("SELECT"):
            await settle()

    def parse(_):
        tracer.start_span("loads").end()

    async def request(name):
        with tracer.start_as_current_span(name) as span:
            await executor.run(label=name)
            assert get_current_span() is span

    g = ag.GraphBuilder("graph")
    g.call(parse, g.call(query, keys=["db"], name="query"), name="parse")
    async with ag.Session(subscribers=[ag.OpenTelemetrySubscriber(provider)]) as session:
        executor = await session.load(g.build())
        await asyncio.gather(request("a"), request("b"))
    spans = {span.context.span_id: span for span in exported.get_finished_spans()}

    def path(span):
        return span.name if span.parent is None else f"{path(spans[span.parent.span_id])}/{span.name}"

    within = ["", "/graph", "/graph/query", "/graph/query/SELECT", "/graph/parse", "/graph/parse/loads"]
    by_path = {path(span): span for span in spans.values()}
    assert set(by_path) == {name + rest for name in "ab" for rest in within} | {
        "b/graph/query waits for keys"
    }
    assert by_path["b/graph"].attributes["asyncgert.label"] == "b"
    assert by_path["a/graph/query"].attributes["asyncgert.keys"] == ("db",)
    assert not caplog.records


async def test_a_failure_is_an_error_and_a_cancellation_is_not(provider, exported):
    g = ag.GraphBuilder("graph")
    g.call(forever, name="forever")
    g.call(fail, KeyError("gone"), name="fail")
    with pytest.raises(KeyError):
        await run_once(g.build(), subscribers=[ag.OpenTelemetrySubscriber(provider)])
    assert {
        span.name: (span.attributes["asyncgert.outcome"], span.status.status_code, len(span.events))
        for span in exported.get_finished_spans()
    } == {
        "fail": ("failed", StatusCode.ERROR, 1),
        "forever": ("cancelled", StatusCode.UNSET, 0),
        "graph": ("failed", StatusCode.ERROR, 0),
    }


async def test_an_error_is_recorded_once_however_many_spans_it_fails(provider, exported):
    @ag.kernel(batch=ag.Batch(2, wait=100))
    async def embed(texts):
        raise asyncio.QueueFull

    async def request():
        return await session.call(embed, "text")

    async with ag.Session(subscribers=[ag.OpenTelemetrySubscriber(provider)]) as session:
        await asyncio.gather(session.call(request), session.call(request), return_exceptions=True)
    spans = exported.get_finished_spans()
    assert {span.attributes["error.type"] for span in spans} == {"asyncio.queues.QueueFull"}
    assert [span.name for span in spans if span.events] == ["embed"]
    [batch] = [span for span in spans if span.name == "embed batch"]
    assert batch.parent is None and batch.attributes["asyncgert.batch"] == 2
    assert [link.context.span_id for span in spans for link in span.links] == [batch.context.span_id] * 2


async def test_an_error_that_a_fallback_raises_again_is_recorded_once(provider, exported):
    async def fail(error=None):
        raise error or OSError

    async with ag.Session(subscribers=[ag.OpenTelemetrySubscriber(provider)]) as session:
        with pytest.raises(OSError):
            await session.options(fallback=fail).call(fail)
    spans = exported.get_finished_spans()
    assert [(span.attributes["error.type"], len(span.events)) for span in spans] == [
        ("OSError", n) for n in (1, 0, 0)
    ]


@in_virtual_time
async def test_flows_caches_and_rates_show(provider, exported):
    async def tokens():
        for token in "abc":
            yield token

    async def join(flow):
        return [token async for token in flow]

    g = ag.GraphBuilder()
    g.call(identity, g.call(join, g.produce(tokens, buffer=1, keys=["llm"])), cache=ag.Cache({}))
    limits = {"llm": ag.Limit(rate=1000)}
    async with ag.Session(limits=limits, subscribers=[ag.OpenTelemetrySubscriber(provider)]) as session:
        executor = await session.load(g.build())
        await asyncio.gather(*[executor.run() for _ in range(2)])
    facts = {each for span in exported.get_finished_spans() for each in span.attributes.items()}
    assert {("asyncgert.items", 3), ("asyncgert.cache", "miss"), ("asyncgert.rates", ("llm",))} < facts
    assert any(name == "asyncgert.flow_wait" for name, _ in facts)


def test_it_is_an_extra():
    code = "import sys; sys.modules['opentelemetry'] = None\nimport asyncgert as ag\n"
    code += "ag.OpenTelemetrySubscriber()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert '-m pip install "opentelemetry-api>=' in result.stderr
