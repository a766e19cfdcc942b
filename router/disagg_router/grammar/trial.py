"""The process that tries grammars. It reads a vocabulary, and then answers each line with a line.

llguidance can overflow its stack, or run for minutes, on a few kilobytes. So each trial is a fork
with limits of its own, and only a grammar that has passed ever reaches a worker.
"""

import json
import os
import signal
import sys
import threading

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from disagg_api.tokens.grammars import grammar_vocabulary, start_matcher
from disagg_router.grammar.source import Source, to_grammar

CPU_LIMIT_S = 1.0
# Far less than a worker's thread has.
STACK_BYTES = 1 << 20
MAX_PROBLEM_CHARS = 300


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its router closes the pipe.
    try:
        vocabulary = grammar_vocabulary(Tokenizer.from_str(json.loads(sys.stdin.readline())))
    except ValueError as error:
        for _ in sys.stdin:
            _say(problem=f"llguidance cannot use this model's tokenizer: {error}")
        return
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
            threading.stack_size(STACK_BYTES)
            threading.Thread(target=_try, args=(vocabulary, Source(*json.loads(line)))).start()
            signal.pause()
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            slow = status == -signal.SIGPROF
            cause = f"takes over {CPU_LIMIT_S:g} s to compile" if slow else "nests too deeply"
            _say(problem=f"it {cause}; simplify it")


def _try(vocabulary: LLTokenizer, source: Source) -> None:
    grammar = ""
    try:
        grammar = to_grammar(source)
        matcher = start_matcher(vocabulary, grammar)
        matcher.compute_bitmask()
        problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    except BaseException as error:  # A panic in Rust is no Exception.
        problem = str(error) or type(error).__name__
    signal.setitimer(signal.ITIMER_PROF, 0)
    _say(grammar, problem)
    os._exit(0)


def _say(grammar: str = "", problem: str = "") -> None:
    print(json.dumps([grammar, problem[:MAX_PROBLEM_CHARS]]), flush=True)


if __name__ == "__main__":
    main()
