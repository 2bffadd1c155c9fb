"""Text vectorizers: from documents to counts of words, and from counts to tf-idf."""

import re
from itertools import groupby
from typing import Any

import numpy as np

from . import strings
from .arithmetic import Numbers
from .data import Flow
from .graph import Graph
from .scalers import unit_rows

#: Python's and onnxruntime's regular expressions differ. These patterns just find runs of one
#: class of characters, and each is given with that class and the length of the shortest run.
TOKEN_PATTERNS = {
    r"(?u)\b\w\w+\b": (r"\w", 2),
    r"\b\w\w+\b": (r"\w", 2),
    r"(?u)\b\w+\b": (r"\w", 1),
    r"\b\w+\b": (r"\w", 1),
    r"\w+": (r"\w", 1),
    r"[a-zA-Z]+": (r"[a-zA-Z]", 1),
    r"\S+": (r"\S", 1),
}


def word_counts(vectorizer: Any, flow: Flow) -> Numbers:
    graph = flow.graph
    documents = _preprocessed(vectorizer, graph, flow.whole()[0])
    words = _words(vectorizer, graph, documents)

    # Terms that are not in the vocabulary are counted in one more column, which is cut off.
    vocabulary = {term: int(column) for term, column in vectorizer.vocabulary_.items()}
    terms = _ngrams(graph, words, *vectorizer.ngram_range)
    columns = graph.look_up(terms, vocabulary, default=len(vocabulary))
    zeros = graph.filled(columns, len(vocabulary) + 1, 0.0)
    ones = graph.add("Expand", graph.constant(1.0), graph.add("Shape", columns))
    totals = graph.add("ScatterElements", zeros, columns, ones, axis=1, reduction="add")
    counts = Numbers(graph, graph.sliced(totals, 0, -1))
    return counts.clipped(0, 1) if vectorizer.binary else counts


def tfidf_of_text(vectorizer: Any, flow: Flow) -> Numbers:
    return _tfidf(vectorizer, word_counts(vectorizer, flow))


def tfidf_of_counts(transformer: Any, flow: Flow) -> Numbers:
    return _tfidf(transformer, flow.checked_numbers(transformer))


def _tfidf(step: Any, counts: Numbers) -> Numbers:
    if step.sublinear_tf:
        counts = (counts.apply("Log") + 1).replaced(counts.equals(0), 0)
    if step.use_idf:
        counts = counts * step.idf_
    return counts if step.norm is None else unit_rows(counts, step.norm)


def _preprocessed(vectorizer: Any, graph: Graph, documents: str) -> str:
    """Lower the case and strip the accents, as far as the vectorizer does."""
    if not vectorizer.lowercase and vectorizer.strip_accents is None:
        return documents
    characters = strings.characters_of(graph, documents)
    known_words = "".join([*vectorizer.vocabulary_, *(vectorizer.get_stop_words() or ())])
    if vectorizer.lowercase and "\N{GREEK CAPITAL LETTER SIGMA}" in known_words.upper():
        characters = strings.with_final_sigmas(graph, characters)
    characters = strings.mapped(graph, characters, vectorizer.build_preprocessor())
    return strings.concatenated(graph, characters)


def _words(vectorizer: Any, graph: Graph, documents: str) -> str:
    """Return a row of words for each document, without the stop words."""
    character_class, shortest = TOKEN_PATTERNS[vectorizer.token_pattern]
    letter = _spelled_out(character_class)
    words = strings.split(graph, documents, tokenexp=letter * shortest + "+")
    # If no document has a word, the matrix has no column, which later operators refuse.
    words = graph.add("Concat", words, graph.filled(words, 1, ""), axis=1)

    stop_words = vectorizer.get_stop_words()
    if not stop_words:
        return words
    is_kept = graph.look_up(words, dict.fromkeys(sorted(stop_words), 0), default=1)
    return strings.packed(graph, words, is_kept, padding="")[0]


def _spelled_out(character_class: str) -> str:
    """Return a class of Python's `re` as ranges of code points, which onnxruntime reads alike."""
    everything = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    points = map(ord, re.findall(character_class, everything))
    ranges = []
    # Within a run of consecutive code points, each is equally far ahead of its index.
    for _, run in groupby(enumerate(points), lambda pair: pair[1] - pair[0]):
        run_points = [point for _, point in run]
        ranges.append(rf"\x{{{run_points[0]:x}}}-\x{{{run_points[-1]:x}}}")
    return f"[{''.join(ranges)}]"


def _ngrams(graph: Graph, words: str, shortest: int, longest: int) -> str:
    """Return the n-grams of each row. Those that include padding match no term."""
    padded = graph.add("Concat", words, graph.filled(words, longest, ""), axis=1)
    by_length = [words]
    for offset in range(1, longest):
        spaced = graph.add("StringConcat", by_length[-1], graph.constant(" "))
        following = graph.sliced(padded, offset, offset - longest)
        by_length.append(graph.add("StringConcat", spaced, following))
    return graph.joined(by_length[shortest - 1 :], np.object_)
