"""Text vectorizers: from documents to counts of words, and from counts to tf-idf."""

import re
from typing import Any

import numpy as np

from . import strings
from .arithmetic import Numbers
from .data import Flow
from .graph import Graph
from .scalers import normalize_rows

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


def count_vectorizer(vectorizer: Any, flow: Flow) -> Numbers:
    graph = flow.graph
    documents = _preprocess(vectorizer, graph, flow.as_tensor())
    words = _split_words(vectorizer, graph, documents)
    shortest, longest = vectorizer.ngram_range
    terms = _ngrams(graph, words, shortest=shortest, longest=longest)

    # Terms that are not in the vocabulary are counted in one more column, which is cut off.
    vocabulary = {term: int(column) for term, column in vectorizer.vocabulary_.items()}
    columns = graph.look_up(terms, vocabulary, default=len(vocabulary))
    zeros = graph.full(columns, width=len(vocabulary) + 1, value=0.0)
    ones = graph.add("Expand", graph.constant(1.0), graph.add("Shape", columns))
    totals = graph.add("ScatterElements", zeros, columns, ones, axis=1, reduction="add")
    counts = Numbers(graph, graph.slice(totals, stop=-1))
    return counts.clip(0, 1) if vectorizer.binary else counts


def tfidf_vectorizer(vectorizer: Any, flow: Flow) -> Numbers:
    return _tfidf(vectorizer, count_vectorizer(vectorizer, flow))


def tfidf_transformer(transformer: Any, flow: Flow) -> Numbers:
    return _tfidf(transformer, flow.checked_numbers(transformer))


def _tfidf(step: Any, counts: Numbers) -> Numbers:
    if step.sublinear_tf:
        logarithms = counts.apply("Log") + 1
        counts = logarithms.replace(where=counts.equals(0), by=0)
    if step.use_idf:
        counts = counts * step.idf_
    return counts if step.norm is None else normalize_rows(counts, step.norm)


def _preprocess(vectorizer: Any, graph: Graph, documents: str) -> str:
    """Lower the case and strip the accents, as far as the vectorizer does."""
    if not vectorizer.lowercase and vectorizer.strip_accents is None:
        return documents
    characters = strings.split_characters(graph, documents)

    # The form of a sigma only matters if a word that the vectorizer knows has one.
    stop_words = vectorizer.get_stop_words() or ()
    known_words = "".join([*vectorizer.vocabulary_, *stop_words])
    if vectorizer.lowercase and strings.CAPITAL_SIGMA in known_words.upper():
        characters = strings.lower_final_sigmas(graph, characters)

    characters = strings.map_characters(graph, characters, vectorizer.build_preprocessor())
    return strings.join_characters(graph, characters)


def _split_words(vectorizer: Any, graph: Graph, documents: str) -> str:
    """Return a row of words for each document, without the stop words."""
    character_class, shortest = TOKEN_PATTERNS[vectorizer.token_pattern]
    letter = _as_code_point_ranges(character_class)
    words = strings.tokenize(graph, documents, tokenexp=letter * shortest + "+")
    # If no document has a word, the matrix has no column, which later operators refuse.
    words = graph.add("Concat", words, graph.full(words, width=1, value=""), axis=1)

    stop_words = vectorizer.get_stop_words()
    if not stop_words:
        return words
    is_kept = graph.look_up(words, dict.fromkeys(sorted(stop_words), 0), default=1)
    kept_words, _ = strings.pack(graph, words, is_kept=is_kept, padding="")
    return kept_words


def _as_code_point_ranges(character_class: str) -> str:
    """Spell out a class of Python's `re`, so that onnxruntime reads it alike."""
    without_surrogates = [*range(0xD800), *range(0xE000, 0x110000)]
    all_characters = "".join(chr(code_point) for code_point in without_surrogates)
    members = np.array([ord(char) for char in re.findall(character_class, all_characters)])

    starts_of_runs = np.flatnonzero(np.diff(members) > 1) + 1
    runs = np.split(members, starts_of_runs)
    ranges = [rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs]
    return f"[{''.join(ranges)}]"


def _ngrams(graph: Graph, words: str, *, shortest: int, longest: int) -> str:
    """Return the n-grams of each row. Those that include padding match no term."""
    padded = graph.add("Concat", words, graph.full(words, width=longest, value=""), axis=1)
    by_length = [words]
    for offset in range(1, longest):
        # Each n-gram is the one that is a word shorter, a space, and the word `offset` further on.
        with_space = graph.add("StringConcat", by_length[-1], graph.constant(" "))
        next_words = graph.slice(padded, start=offset, stop=offset - longest)
        by_length.append(graph.add("StringConcat", with_space, next_words))
    return graph.hstack(by_length[shortest - 1 :], object)
