"""Python's string methods in a graph.

ONNX's own StringNormalizer needs a system locale, and changes case by other rules than Python. So
strings are split into characters, which are mapped by tables that Python makes, and joined again.
Such a matrix of characters has a row for each string, which is padded with empty strings.
"""

import sys
import unicodedata
from collections.abc import Callable
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from .._data.tables.spellings import PLAIN_NUMBER
from .data import as_text
from .graph import Graph

CAPITAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"
FINAL_SIGMA = "\N{GREEK SMALL LETTER FINAL SIGMA}"


@cache
def alphabet() -> str:
    """Return all characters but surrogates, and those that are unassigned or for private use."""
    characters = (chr(code_point) for code_point in range(sys.maxunicode + 1))
    left_out = ("Cs", "Cn", "Co")
    return "".join(char for char in characters if unicodedata.category(char) not in left_out)


def tokenize(graph: Graph, strings: str, **attributes: object) -> str:
    """Split each string by onnxruntime's Tokenizer into a row, which is padded with ""."""
    vector = graph.add("Reshape", strings, graph.constant([-1]))
    # The Tokenizer gives no matrix for no strings, so it gets one more, whose row is dropped.
    vector = graph.add("Concat", graph.constant([" "]), vector, axis=0)
    rows = graph.add(
        "Tokenizer",
        vector,
        domain="com.microsoft",
        mark=0,
        mincharnum=1,
        pad_value="",
        **attributes,
    )
    return graph.slice(rows, start=1, axis=0)


def split_characters(graph: Graph, strings: str) -> str:
    """Return a row of characters for each string. A space is appended, so that no row is empty."""
    with_space = graph.add("StringConcat", strings, graph.constant(" "))
    return tokenize(graph, with_space, separators=[""])


def map_characters(graph: Graph, characters: str, function: Callable[[str], str]) -> str:
    """Apply a function to each character, through a table of the characters that it changes."""
    changes = {char: function(char) for char in alphabet() if function(char) != char}
    unchanged = "unchanged"  # No character is mapped to this word.
    changed = graph.look_up(characters, changes, default=unchanged)
    is_unchanged = graph.add("Equal", changed, graph.constant(unchanged))
    return graph.add("Where", is_unchanged, characters, changed)


def join_characters(graph: Graph, characters: str) -> str:
    """Join each row into one string, in a loop that joins neighbours until one column is left."""
    body = graph.loop_body()
    parts = "loop/parts"
    # One more column gives the last part a neighbour if their number is odd.
    padded = body.add("Concat", parts, body.full(parts, width=1, value=""), axis=1)
    left = body.slice(padded, start=0, stop=-1, step=2)
    right = body.slice(padded, start=1, step=2)
    pairs = body.add("StringConcat", left, right)
    width = body.add("Gather", body.add("Shape", pairs), body.constant(1))
    goes_on = body.add("Greater", width, body.constant(1))

    # ONNX passes a loop's body the number of the round and the condition before its own state.
    inputs = [
        helper.make_tensor_value_info("loop/round", TensorProto.INT64, []),
        helper.make_tensor_value_info("loop/went_on", TensorProto.BOOL, []),
        helper.make_tensor_value_info(parts, TensorProto.STRING, [None, None]),
    ]
    outputs = [
        helper.make_tensor_value_info(goes_on, TensorProto.BOOL, []),
        helper.make_tensor_value_info(pairs, TensorProto.STRING, [None, None]),
    ]
    built = body.model().graph
    loop = helper.make_graph(built.node, "join", inputs, outputs, built.initializer)
    no_limit_on_rounds = ""
    return graph.add("Loop", no_limit_on_rounds, graph.constant(True), characters, body=loop)


def stripped_and_folded(graph: Graph, columns: list[str]) -> tuple[str, str]:
    """Return `text.strip()` and `text.strip().casefold()` of some columns, as two matrices."""
    characters = split_characters(graph, graph.hstack(columns, object))
    stripped = _strip(graph, characters)
    folded = map_characters(graph, stripped, str.casefold)

    shape = graph.constant([-1, len(columns)])
    return (
        graph.add("Reshape", join_characters(graph, stripped), shape),
        graph.add("Reshape", join_characters(graph, folded), shape),
    )


def _strip(graph: Graph, characters: str) -> str:
    """Replace the white space at both ends of each row by empty strings."""
    blanks = ["", *(char for char in alphabet() if char.isspace())]
    is_visible = graph.look_up(characters, dict.fromkeys(blanks, 0), default=1)

    # A character stays if there is a visible one both up to it and from it on.
    n_up_to = _cumsum(graph, is_visible)
    n_from = _cumsum(graph, is_visible, reverse=True)
    is_inside = graph.cast(graph.add("Mul", n_up_to, n_from), bool)
    return graph.add("Where", is_inside, characters, graph.constant(""))


def _cumsum(graph: Graph, matrix: str, *, reverse: bool = False) -> str:
    along_rows = graph.constant(1)
    return graph.add("CumSum", matrix, along_rows, reverse=int(reverse))


def respell_numbers(graph: Graph, texts: str, spellings: list[str]) -> str:
    """Replace each text that is the same number as one of some spellings by that spelling.

    So "7.0" and "07" become "7" if that is one of them. All other texts stay as they are.
    """
    positions = _positions_by_number(spellings)
    if not positions:
        return texts

    is_number = graph.add("RegexFullMatch", texts, pattern=PLAIN_NUMBER.pattern)
    numbers = graph.cast(graph.add("Where", is_number, texts, graph.constant("nan")), float)
    position = graph.look_up(numbers, positions, default=-1)
    respelled = graph.add("Gather", graph.constant(spellings, object), position)
    is_unknown = graph.add("Less", position, graph.constant(0))
    return graph.add("Where", is_unknown, texts, respelled)


def _positions_by_number(spellings: list[str]) -> dict[float, int]:
    numbers = {
        float(spelling): position
        for position, spelling in enumerate(spellings)
        if _is_spelled_as_number(spelling)
    }
    # A float32 is usually written with just the digits that it needs, as 0.1 for 0.10000000149.
    shortened = {
        float(str(np.float32(number))): position
        for number, position in numbers.items()
        if not number.is_integer() and float(np.float32(number)) == number
    }
    return shortened | numbers


def _is_spelled_as_number(text: str) -> bool:
    """Tell whether a text is how `as_text` writes a number. A code such as "007" is not."""
    if not PLAIN_NUMBER.fullmatch(text):
        return False
    number = float(text)
    is_unique = abs(number) < 2**53  # From there on, different integers are the same float.
    return is_unique and as_text(number) == text


def pack(graph: Graph, values: str, *, is_kept: str, padding: int | str) -> tuple[str, str]:
    """Move the kept elements of each row together, with padding before and after them.

    `is_kept` holds 0 or 1. The second result has the new column of each kept element, which counts
    from 1. It has 0 for a dropped element, since column 0 holds padding.
    """
    new_columns = graph.add("Mul", _cumsum(graph, is_kept), is_kept)
    blank = graph.constant(padding)
    kept = graph.add("Where", graph.cast(is_kept, bool), values, blank)

    padded_shape = graph.add("Add", graph.add("Shape", values), graph.constant([0, 2]))
    all_blank = graph.add("Expand", blank, padded_shape)
    packed = graph.add("ScatterElements", all_blank, new_columns, kept, axis=1)
    return packed, new_columns


def lower_final_sigmas(graph: Graph, characters: str) -> str:
    """Lower each capital sigma that ends a word, which `str.lower` gives a letter of its own.

    A sigma ends a word if a letter with a case comes before it, and none after it. Python looks at
    the nearest character on each side, but past accents and the like.
    """
    cased = {char: 1 for char in alphabet() if _has_final_sigma_after(char)}
    skipped = {
        char: 0 for char in alphabet() if char not in cased and _has_final_sigma_after(f"A{char}")
    }
    is_cased = graph.look_up(characters, cased, default=0)
    is_looked_at = graph.look_up(characters, skipped, default=1)
    packed_is_cased, columns = pack(graph, is_cased, is_kept=is_looked_at, padding=0)

    def is_cased_at(offset: int) -> str:
        neighbours = graph.add("Add", columns, graph.constant(offset))
        return graph.cast(graph.add("GatherElements", packed_is_cased, neighbours, axis=1), bool)

    ends_word = graph.add("And", is_cased_at(-1), graph.add("Not", is_cased_at(1)))
    is_sigma = graph.add("Equal", characters, graph.constant(CAPITAL_SIGMA))
    is_final = graph.add("And", is_sigma, ends_word)
    return graph.add("Where", is_final, graph.constant(FINAL_SIGMA), characters)


def _has_final_sigma_after(text: str) -> bool:
    return f"{text}{CAPITAL_SIGMA}".lower().endswith(FINAL_SIGMA)
