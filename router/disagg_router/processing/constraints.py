"""Joins all that constrains a request's output in one grammar.

That is its structured output, its required or strict tool calls, and its budget for thinking. A
grammar follows from the tokens alone, so none of these needs state that a lost worker would take.
"""

from disagg_router.grammar.lark import SPACE, Lark
from disagg_router.grammar.spec import GrammarSpec
from disagg_router.parsers.formats import REQUIRED
from disagg_router.parsers.output_parser import ParserConfig, Section
from disagg_router.processing import harmony_grammar
from disagg_router.protocols.base import GenerationRequest
from disagg_router.text.tokenizer import Tokenizer
from disagg_router.validation import invalid

_FRAME_ONLY = GrammarSpec("none", "")
_GAP = r"/\n{1,2}/?"


def constraint_of(
    request: GenerationRequest, tokenizer: Tokenizer, config: ParserConfig | None
) -> tuple[str, GrammarSpec] | None:
    """Returns the field to name in errors and the grammar, if the request needs one."""
    constraint = request.constraint
    if config and request.tool_choice == "required":
        constraint = "tool_choice", _FRAME_ONLY
    elif config and not constraint and config.has_strict_tools:
        constraint = "tools", _FRAME_ONLY
    budget = _budget(request, config)
    if constraint is None:
        if config is None or budget is None:
            return None
        lark = Lark(tokenizer.vocabulary)
        if config.has_channels:
            frame = harmony_grammar.budget_alone(lark, budget)
        else:
            frame = _budget_alone(lark, config, tokenizer, budget)
        return "thinking_token_budget", _FRAME_ONLY._replace(frame=frame)
    param, spec = constraint
    if request.ignore_eos or request.min_tokens:
        other = "ignore_eos" if request.ignore_eos else "min_tokens"
        raise invalid(other, f"the grammar of {param} decides where the answer ends; send only one")
    if not tokenizer.end_of_text_ids and not request.stop_token_ids:
        raise invalid(param, "this model has no end-of-text token; name one in stop_token_ids")
    if config is None:
        return constraint
    lark = Lark(tokenizer.vocabulary)
    if config.has_channels:
        final = (
            None if param == "tool_choice" else lark.text() if spec is _FRAME_ONLY else "@answer"
        )
        return param, spec._replace(frame=harmony_grammar.turn(lark, config, budget, final))
    answer, calls = _answer(lark, config, param, is_free=spec is _FRAME_ONLY)
    start = _after_thinking(lark, config, tokenizer, budget, answer, calls)
    return param, spec._replace(frame=lark.source(start))


def _budget(request: GenerationRequest, config: ParserConfig | None) -> int | None:
    """Returns None for a budget that cannot be reached, which spares the request a grammar."""
    budget, most = request.thinking_token_budget, request.max_tokens
    if budget is None or config is None or config.first is Section.ANSWER:
        return None
    if config.has_channels and config.is_continued:
        return None
    return None if most is not None and budget >= most else budget


def _answer(lark: Lark, config: ParserConfig, param: str, *, is_free: bool) -> tuple[str, str]:
    """Returns the expression for all that follows the reasoning, and that for calls alone."""
    if (form := config.tool_format) is None:
        return "@answer", ""
    if form.leading_openers and not is_free:
        problem = f"this model's calls cannot be told from an answer under {param}"
        raise invalid("tool_choice", f"{problem}; set it to none or required")
    rests = form.grammar(lark, config.tools, parallel=config.parallel)
    if form is REQUIRED:
        return rests[""], ""
    call = lark.either(f"{lark.literal(opener)} {rest}" for opener, rest in rests.items())
    calls = f"{call} ({SPACE} {call})*" if config.parallel and not form.leading_openers else call
    if not is_free:
        return f"(@answer | {calls})", calls
    # The text is free until an opener, and the grammar holds from there to the end of the call.
    if form.leading_openers:
        text = lark.text(form.openers, r"/\s*([^\s{\[](?s:.*))?/")
        options = (f"{lark.through(text, key) if key else ''} {it}" for key, it in rests.items())
        return lark.either([text, *options]), calls
    text = lark.text(rests)
    lazy = lark.either(f"{lark.through(text, opener)} {rest}" for opener, rest in rests.items())
    return (f"{lazy}* {text}" if config.parallel else f"({lazy} | {text})"), calls


def _after_thinking(
    lark: Lark,
    config: ParserConfig,
    tokenizer: Tokenizer,
    budget: int | None,
    answer: str,
    calls: str,
) -> str:
    if config.first is Section.ANSWER:
        return answer
    start, end = config.think_tags
    call_ids = _call_ids(config, tokenizer)
    if budget is not None:
        end_id = _tag_id(tokenizer, end)
        thought = _at_most(lark.any_token(end_id, *call_ids), budget)
        rest = f"{thought} <[{end_id}]> {_GAP} {answer}"
    else:
        thought = lark.text([end, *config.openers] if call_ids else [end])
        rest = f"{lark.through(thought, end)} {_GAP} {answer}"
    if call_ids:
        rest = f"({rest} | {thought} {calls})"
    if config.first is Section.REASONING:
        return rest
    if start not in tokenizer.vocabulary.special and budget is None:
        return answer
    return f"{_GAP} <[{_tag_id(tokenizer, start)}]> {rest} | {answer}"


def _budget_alone(lark: Lark, config: ParserConfig, tokenizer: Tokenizer, budget: int) -> str:
    """Allows every token, except that a spent budget allows only what ends the reasoning."""
    ends = (_tag_id(tokenizer, config.think_tags[1]), *_call_ids(config, tokenizer))
    end = lark.either(f"<[{each}]>" for each in ends)
    token, rest = lark.any_token(*ends), f"{end} {lark.any_token()}*"
    if budget:
        # The output may end while the model reasons, but not in place of the forced tag.
        rest = f"{_at_most(token, budget - 1)} ({token}? {rest})?"
    if config.first is Section.REASONING:
        return lark.source(rest)
    start = _tag_id(tokenizer, config.think_tags[0])
    return lark.source(f"{lark.any_token(start)}* (<[{start}]> {rest})?")


def _call_ids(config: ParserConfig, tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens, besides the closing tag, that end the reasoning."""
    form = config.tool_format
    openers = form.openers if form and form.ends_thinking else ()
    return [found for found in map(tokenizer.backend.token_to_id, openers) if found is not None]


def _at_most(rule: str, count: int) -> str:
    return f"{rule}{{0,{count}}}" if count else ""


def _tag_id(tokenizer: Tokenizer, tag: str) -> int:
    token_id: int | None = tokenizer.backend.token_to_id(tag)
    if token_id is None:
        problem = f"a budget needs {tag} to be one token, and this model has no such token"
        raise invalid("thinking_token_budget", f"{problem}; send no budget")
    return token_id
