import html
import re

import asyncgert as ag
from tests.helpers import add, identity

HOSTILE = 'a"b\\ <i>&amp; `x` _y_ ]\n\x1b[2J end'
SHOWN = r'a"b\ <i>&amp; `x` _y_ ]\n\x1b[2J end'


def sample():
    g = ag.GraphBuilder("sample")
    with g.init():
        pool = g.call(identity, g.const_data("url"), name="pool")
    rows = g.call(add, pool, g.feed("user"), 30, keys=["db"], name="rows")
    g.guard(rows, print, name="close")
    size = g.cond(rows, lambda: g.call(len, rows, name="count"), lambda: 0, name="size")
    return g.build({"size": size})


def test_a_graph_prints_as_a_listing():
    assert str(sample()).splitlines() == [
        "graph sample",
        "  Init:",
        "    pool = identity(const_data 'url')",
        "  Main:",
        "    rows = add(pool, feed 'user', 30)  [keys db]",
        "    size = If(rows)",
        "      size/then:",
        "        count = len(rows)  [thread]",
        "        return count",
        "      size/otherwise:",
        "        return 0",
        "    close = print(rows)  [guarder; thread; after size]",
        "    output size = size",
    ]
    assert repr(sample()) == "<ExecuteGraph 'sample': 3 nodes, feeds ['user'], outputs ['size']>"


def test_both_pictures_have_every_edge():
    expected = {
        ("const_data 'url'", "pool"),
        ("pool", "rows"),
        ("feed 'user'", "rows"),
        ("rows", "size"),
        ("rows", "count"),
        ("count", "size"),
        ("rows", "close"),
        ("size", "close"),
        ("size", "output 'size'"),
    }
    for text, shape, edge in [
        (sample().to_dot(), r'(\w+) \[label="([^"\\]*)', r"(\w+) -> (\w+)"),
        (sample().to_mermaid(), r'(\w+)\(?\["([^"<]*)', r"(\w+) -[-.]-?> (\w+)"),
    ]:
        labels = dict(re.findall(shape, text))
        assert {(labels[a], labels[b]) for a, b in re.findall(edge, text)} == expected


def test_names_stay_text():
    g = ag.GraphBuilder(HOSTILE)
    g.call(identity, name=HOSTILE, keys=[HOSTILE])
    graph = g.build()
    assert f"    {SHOWN} = identity()" in str(graph)

    [dot] = re.findall(r'mn0 \[label="((?:[^"\\]|\\.)*)"\];\n', graph.to_dot())
    unescaped = re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], dot)
    assert html.unescape(unescaped) == f"{SHOWN}\nidentity; keys {SHOWN}"

    [mermaid] = re.findall(r'mn0\["([\w #;,./\']*)<br>', graph.to_mermaid())
    assert html.unescape(mermaid.replace("#", "&#")) == SHOWN
