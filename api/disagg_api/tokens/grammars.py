"""How llguidance is set up. A router tries each grammar just as a worker will then run it."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
_END = "<\ufdd0end of grammar\ufdd1>"


def grammar_vocabulary(backend: Tokenizer) -> LLTokenizer:
    """Takes about a second, and changes `backend`. Raises ValueError.

    Each request has its own tokens that end an answer, and a model may have several or none. So
    llguidance gets one more token, the last, whose bit in a mask says that the answer may end."""
    backend.add_special_tokens([_END])
    return LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(_END))


def start_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A bad grammar gives a matcher with `is_error`. A very deep one overflows the stack."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
