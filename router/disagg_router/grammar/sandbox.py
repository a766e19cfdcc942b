"""The process that tries grammars. It reads a vocabulary, and then answers each line with a line.

llguidance can overflow its stack, or run for minutes, on a few kilobytes. So each trial is a fork
with limits of its own, and only a grammar that has passed ever reaches a worker.
Its arguments are a socket for each of the limits on time.
"""

import json
import os
import signal
import sys
import threading

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from disagg_api.tokens.grammars import grammar_vocabulary, start_matcher
from disagg_router.grammar.spec import CPU_LIMITS_S, GrammarSpec, to_grammar

# Far less than a worker's thread has.
STACK_BYTES = 1 << 20
MAX_PROBLEM_CHARS = 300
SLOW_NICENESS = 10


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends when its router closes the socket.
    vocabulary: LLTokenizer | ValueError
    try:
        vocabulary = grammar_vocabulary(Tokenizer.from_buffer(sys.stdin.buffer.read()))
    except ValueError as error:
        vocabulary = error
    # The slow stage is a fork, so that the two share the vocabulary's memory.
    stage = int(os.fork() == 0)
    os.nice(SLOW_NICENESS * stage)
    sockets = list(map(int, sys.argv[1:]))
    os.dup2(sockets[stage], sys.stdout.fileno())
    os.close(sockets[1 - stage])
    with os.fdopen(sockets[stage], "rb") as questions:
        for line in questions:
            if isinstance(vocabulary, ValueError):
                _say(problem=f"llguidance cannot use this model's tokenizer: {vocabulary}")
            else:
                _try_in_a_fork(vocabulary, GrammarSpec(*json.loads(line)), CPU_LIMITS_S[stage])


def _try_in_a_fork(vocabulary: LLTokenizer, spec: GrammarSpec, limit_s: float) -> None:
    if (child := os.fork()) == 0:
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=_try, args=(vocabulary, spec)).start()
        signal.pause()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        slow = status == -signal.SIGPROF
        cause = f"takes over {limit_s:g} s to compile" if slow else "nests too deeply"
        _say(problem=f"it {cause}; simplify it", timed_out=slow)


def _try(vocabulary: LLTokenizer, spec: GrammarSpec) -> None:
    grammar = ""
    try:
        grammar = to_grammar(spec)
        matcher = start_matcher(vocabulary, grammar)
        matcher.compute_bitmask()
        problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    except BaseException as error:  # A panic in Rust is no Exception.
        problem = str(error) or type(error).__name__
    signal.setitimer(signal.ITIMER_PROF, 0)
    _say(grammar, problem)
    os._exit(0)


def _say(grammar: str = "", problem: str = "", *, timed_out: bool = False) -> None:
    print(json.dumps([grammar, problem[:MAX_PROBLEM_CHARS], timed_out]), flush=True)


if __name__ == "__main__":
    main()
