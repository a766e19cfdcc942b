"""How llguidance is set up. A router tries each grammar just as a worker will then run it."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_LIMITS = LLParserLimits(verbose_errors=False)


def grammar_vocabulary(tokenizer_json: str, size: int, end_of_text: Sequence[int]) -> LLTokenizer:
    """`size` is the model's, which may be padded. Takes about a second. Raises ValueError."""
    return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(end_of_text) or None)


def start_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A bad grammar gives a matcher with `is_error`. A very deep one overflows the stack."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
