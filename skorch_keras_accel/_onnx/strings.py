"""Python's string methods in a graph.

ONNX's own StringNormalizer needs a system locale, and changes case by other rules than Python. So
strings are split into characters, which are mapped by tables that Python makes, and joined again.
"""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache

from onnx import TensorProto, helper

from .graph import Graph


@cache
def alphabet() -> str:
    """Return all characters but surrogates, and those that are unassigned or for private use."""
    characters = map(chr, range(sys.maxunicode + 1))
    left_out = ("Cs", "Cn", "Co")
    return "".join(char for char in characters if unicodedata.category(char) not in left_out)


def split(graph: Graph, strings: str, **how: object) -> str:
    """Split each string by onnxruntime's Tokenizer into a row, which is padded with ""."""
    vector = graph.add("Reshape", strings, graph.constant([-1]))
    # The Tokenizer gives no matrix for no strings, so it gets one more, whose row is dropped.
    vector = graph.add("Concat", graph.constant([" "]), vector, axis=0)
    options = {"mark": 0, "mincharnum": 1, "pad_value": "", **how}
    rows = graph.add("Tokenizer", vector, domain="com.microsoft", **options)
    return graph.sliced(rows, 1, axis=0)


def characters_of(graph: Graph, strings: str) -> str:
    """Return a row of characters for each string. A space is appended, so that no row is empty."""
    return split(graph, graph.add("StringConcat", strings, graph.constant(" ")), separators=[""])


def mapped(graph: Graph, characters: str, function: Callable[[str], str]) -> str:
    """Apply a function to each character."""
    changes = {char: function(char) for char in alphabet() if function(char) != char}
    unchanged = "unchanged"  # No character is mapped to this word.
    changed = graph.look_up(characters, changes, default=unchanged)
    is_unchanged = graph.add("Equal", changed, graph.constant(unchanged))
    return graph.add("Where", is_unchanged, characters, changed)


def concatenated(graph: Graph, characters: str) -> str:
    """Join each row of a matrix of strings, by joining neighbours until one column is left."""
    body = graph.loop_body()
    parts = "loop/parts"
    padded = body.add("Concat", parts, body.filled(parts, 1, ""), axis=1)
    pairs = body.add("StringConcat", body.sliced(padded, 0, -1, 2), body.sliced(padded, 1, None, 2))
    width = body.add("Gather", body.add("Shape", pairs), body.constant(1))
    goes_on = body.add("Greater", width, body.constant(1))

    nodes = body.model().graph
    declared = helper.make_tensor_value_info
    inputs = [
        declared("loop/round", TensorProto.INT64, []),
        declared("loop/went_on", TensorProto.BOOL, []),
        declared(parts, TensorProto.STRING, [None, None]),
    ]
    outputs = [
        declared(goes_on, TensorProto.BOOL, []),
        declared(pairs, TensorProto.STRING, [None, None]),
    ]
    loop = helper.make_graph(nodes.node, "join", inputs, outputs, nodes.initializer)
    return graph.add("Loop", "", graph.constant(True), characters, body=loop)


def stripped_and_folded(graph: Graph, columns: list[str]) -> tuple[str, str]:
    """Return `text.strip()` and `text.strip().casefold()` of some columns, as two matrices."""
    characters = characters_of(graph, graph.joined(columns, object))
    blanks = dict.fromkeys(("", *filter(str.isspace, alphabet())), 0)
    is_visible = graph.look_up(characters, blanks, default=1)
    n_before = graph.add("CumSum", is_visible, graph.constant(1))
    n_after = graph.add("CumSum", is_visible, graph.constant(1), reverse=1)
    is_inside = graph.cast(graph.add("Mul", n_before, n_after), bool)
    stripped = graph.add("Where", is_inside, characters, graph.constant(""))
    folded = mapped(graph, stripped, str.casefold)

    shape = graph.constant([-1, len(columns)])
    return (
        graph.add("Reshape", concatenated(graph, stripped), shape),
        graph.add("Reshape", concatenated(graph, folded), shape),
    )


def packed(graph: Graph, values: str, is_kept: str, padding: int | str) -> tuple[str, str]:
    """Move the kept elements of each row to its front, with padding before and after them.

    `is_kept` holds 0 or 1. Also return each kept element's new position, and 0 for the others.
    """
    positions = graph.add("Mul", graph.add("CumSum", is_kept, graph.constant(1)), is_kept)
    blank = graph.constant(padding)
    shape = graph.add("Add", graph.add("Shape", values), graph.constant([0, 2]))
    kept = graph.add("Where", graph.cast(is_kept, bool), values, blank)
    empty = graph.add("Expand", blank, shape)
    return graph.add("ScatterElements", empty, positions, kept, axis=1), positions


def with_final_sigmas(graph: Graph, characters: str) -> str:
    """Lower each capital sigma that ends a word, which `str.lower` gives a letter of its own."""
    capital, final = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"
    # Python looks at the nearest character on each side, but past accents and the like.
    cased = {char: 1 for char in alphabet() if f"{char}{capital}".lower().endswith(final)}
    skipped = {
        char: 0
        for char in alphabet()
        if char not in cased and f"A{char}{capital}".lower().endswith(final)
    }
    is_cased = graph.look_up(characters, cased, default=0)
    counts = graph.look_up(characters, skipped, default=1)
    neighbours, positions = packed(graph, is_cased, counts, padding=0)

    def is_cased_at(offset: int) -> str:
        shifted = graph.add("Add", positions, graph.constant(offset))
        return graph.cast(graph.add("GatherElements", neighbours, shifted, axis=1), bool)

    ends_word = graph.add("And", is_cased_at(-1), graph.add("Not", is_cased_at(1)))
    is_sigma = graph.add("Equal", characters, graph.constant(capital))
    is_final = graph.add("And", is_sigma, ends_word)
    return graph.add("Where", is_final, graph.constant(final), characters)
