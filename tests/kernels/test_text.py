"""Operators on strings and tokens."""

import pytest
from support.oracle import Case
from support.single_node import texts, whole

import clika_core as clika

TEXTS = texts(["abc", "ABC", "a1_", "é", "É٣", "a b\t", "a.c", "[x]", "", "ab\n", "&-", "\v", "42"])


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w+", r"\W+", r"[\d\s]+", r"[^\S\n]", r"\D*", r"(?i)é|abc", r"\bab\b\s\z", r"\x{e9}", r"(?P<n>a).*"),
        *(r"[[:alpha:]]+", r"[[:^digit:]]+", r"[[:punct:]x]+", r"\Qa.c\E", r"[][x]+", r"[&&-]+", r"[^]a]+"),
        *(r"\p{L}+", r"\p{Lu}\pN", r"[\P{L}a]+"),
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    Case("RegexFullMatch", TEXTS, pattern=pattern).assert_matches_onnxruntime()


def ngrams(x, **changes):
    attributes = {
        "mode": "TF",
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 0,
        "pool_int64s": [0, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2, 1, 1, 0],
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [6, 5, 4, 3, 2, 1, 0],
    }
    return Case("TfIdfVectorizer", x, **attributes | changes)


@pytest.mark.parametrize(
    "case",
    [
        Case("StringConcat", TEXTS[:, None], TEXTS[:2]),
        Case("StringConcat", texts("a"), texts("é")),
        Case("StringSplit", texts([[" a  b ", ""], ["c", "d e f"]]), outputs=2),
        Case("StringSplit", texts(["a--b----c", "", "--"]), outputs=2, delimiter="--"),
        Case("StringSplit", texts(["a b  c", "d"]), outputs=2, maxsplit=1),
        Case("StringNormalizer", texts([["The", "cat"]]), stopwords=["the"], case_change_action="UPPER", locale="C"),
        Case("StringNormalizer", texts(["a"]), stopwords=["a"], is_case_sensitive=1, locale="C"),
        ngrams(whole(0, 3, 3, 40)),
        ngrams(whole(0, 2, 40), max_skip_count=3, min_gram_length=2),
        ngrams(whole(0, 2, 2, 2), max_skip_count=9),
        ngrams(whole(0, 2, 2, 0)),
        ngrams(whole(0, 2, 2, 9), mode="IDF"),
        ngrams(whole(0, 2, 2, 9), mode="TFIDF", ngram_indexes=list(range(7)), weights=[0.5 + i for i in range(7)]),
    ],
    ids=repr,
)
def test_matches_onnxruntime(case):
    case.assert_matches_onnxruntime()


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"(?i)a|ab|\b\d+?", "mincharnum": 1},
        {"tokenexp": "z", "mincharnum": 1},
        {"separators": [" ", r"\.|\.c"], "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(attributes, mark):
    Case("com.microsoft.Tokenizer", TEXTS, mark=mark, pad_value="#", **attributes).assert_matches_onnxruntime()


def test_weights_follow_the_pool_and_not_the_output():
    case = ngrams([0, 0, 2], mode="TFIDF", weights=[10.0, 20.0, 0.0, 0.0, 0.0, 0.0, 0.0])
    assert case.run()[0].tolist() == [0, 0, 0, 0, 0, 20, 20]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("RegexFullMatch", TEXTS, pattern="(a"), "not a regular expression"),
        (Case("StringNormalizer", TEXTS[:, None]), "shape"),
        (ngrams([1], ngram_counts=[0, 3, 8]), "whole n-grams"),
        (ngrams([1], ngram_indexes=[0]), "7 n-grams"),
        (ngrams(TEXTS), "numbers"),
    ],
)
def test_refuses(case, message):
    case.assert_refused(message)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("RegexFullMatch", TEXTS, pattern=r"\p{Greek}"), "Greek"),
        (Case("StringNormalizer", TEXTS, locale="tr_TR"), "tr_TR"),
    ],
)
def test_declines(case, message):
    case.assert_refused(message, clika.Status.UNIMPLEMENTED)
