"""Triton's interpreter, spared the work that changes no result."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from triton.runtime import interpreter


@contextmanager
def quick_interpreter():
    """It would patch the whole language anew for each call from one kernel function to another,
    and check each integer operation for an overflow that it reports only in debug mode."""
    builder, function = interpreter.interpreter_builder, interpreter.InterpretedFunction
    launch, patch_and_call, patched_for = function.run, function.__call__, set()

    def run(*args, **options):
        patched_for.clear()
        return launch(*args, **options)

    def call(self, *args, **options):
        if self.fn.__module__ in patched_for:
            return self.rewrite()(*args, **options)
        patched_for.add(self.fn.__module__)
        return patch_and_call(self, *args, **options)

    with (
        mock.patch.multiple(function, run=run, __call__=call),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield
