"""Spares Triton's interpreter three chores that change no result and take most of its time."""

import functools
from dataclasses import replace
from types import SimpleNamespace

from triton.runtime import interpreter


@functools.cache
def hasten():
    # It works out for each integer operation whether that overflowed, and then does not look.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It builds a table of all the types for each value.
    np_dtype, scalars = interpreter._get_np_dtype, {}

    def remembered_np_dtype(dtype):
        scalar = dtype.scalar
        if scalar.name not in scalars:
            scalars[scalar.name] = np_dtype(scalar)
        return scalars[scalar.name]

    # It patches the whole language at each launch and each call of a helper, and then undoes that.
    patch, patched = interpreter._patch_lang, set()
    for_good = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return for_good

    interpreter._get_np_dtype, interpreter._patch_lang = remembered_np_dtype, patch_once
