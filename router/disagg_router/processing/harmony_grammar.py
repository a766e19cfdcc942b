"""The grammar of a turn in Harmony: any analysis, and then a final answer or one call."""

from disagg_router.grammar.lark import Lark
from disagg_router.parsers.formats.harmony import CHANNEL, MARKERS, MESSAGE, NEXT, header_end
from disagg_router.parsers.output_parser import ParserConfig


def turn(lark: Lark, config: ParserConfig, budget: int | None, final: str | None) -> str:
    """`final` is the expression for the final answer, or None if a call is required."""
    form, then = config.tool_format, lark.literal(NEXT)
    call = form and form.grammar(lark, config.tools, parallel=False)[""]
    if config.is_continued:
        return lark.source(final or f"{then} {call}")
    options = [f"{lark.literal(f'{CHANNEL}final')} {header_end(lark)} {final}"] if final else []
    if call:
        options.append(call)
    if call and final == lark.text():
        preamble = f"{lark.literal(f'{CHANNEL}commentary{MESSAGE}')} {final} {then}"
        options.append(f"{preamble} {call}")
    return lark.source(f"{_analysis(lark, budget)} {lark.either(options)}")


def budget_alone(lark: Lark, budget: int) -> str:
    """Allows every token once a message that is not analysis has begun."""
    other = f'({lark.literal(CHANNEL)} ("final" | "commentary") | " to")'
    return lark.source(f"{_analysis(lark, budget)} {other} {lark.any_token()}*")


def _analysis(lark: Lark, budget: int | None) -> str:
    if budget == 0:
        return ""
    thought = lark.text()
    if budget is not None:
        thought = f"{lark.any_token(*lark.ids_of(MARKERS))}{{0,{budget}}}"
    return f"({lark.literal(f'{CHANNEL}analysis{MESSAGE}')} {thought} {lark.literal(NEXT)})?"
