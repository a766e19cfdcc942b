"""Spares Triton's interpreter two chores that change no result and take most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def hasten():
    # It works out for each integer operation whether that overflowed, and then does not look.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language at each launch, and again at each call of a helper.
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_afresh(grid, *args, **options):
        patched.clear()
        return launch(grid, *args, **options)

    def call_patched(function, *args, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **options)
        patched.add(function.fn.__module__)
        return call(function, *args, **options)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_patched
