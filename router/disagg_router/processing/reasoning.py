"""Detokenizes the output of a model that may reason."""

from collections.abc import Collection, Mapping, Sequence

from disagg_router.parsers.channels import ChannelParser
from disagg_router.parsers.output_parser import ReasoningParser
from disagg_router.text.detokenizer import Detokenizer


class ReasoningDetokenizer(Detokenizer):
    """Sets the reasoning aside token by token, so that stop strings see only the answer."""

    __slots__ = ("_is_last", "_parser", "_reasoning", "reasoning_tokens")

    def __init__(
        self,
        token_bytes: Mapping[int, bytes],
        stop_strings: Sequence[str],
        stop_token_ids: Collection[int],
        min_tokens: int,
        *,
        include_stop: bool,
        parser: ReasoningParser | ChannelParser,
    ) -> None:
        super().__init__(
            token_bytes, stop_strings, stop_token_ids, min_tokens, include_stop=include_stop
        )
        self._parser, self._filters, self._is_last = parser, True, False
        self._reasoning = ""
        self.reasoning_tokens = 0

    def take_reasoning(self) -> str:
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def flush(self) -> str:
        self._is_last = True
        return super().flush()

    def _release(self, new: str) -> str:
        was_done = self._parser.is_done
        reasoning, answer = self._parser.feed(new, last=self._is_last)
        if not was_done and self._parser.has_reasoned:
            self._reasoning += reasoning
            self.reasoning_tokens = self.token_count
        return super()._release(answer)
