"""Takes out of Triton's interpreter some work that has no effect, and most of its time with it."""

import dataclasses


def skip_unused_overflow_checks(monkeypatch):
    """Each int32 operation is repeated in int64 for an assertion that only `debug` would make."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    unchecked = dataclasses.replace(options, sanitize_overflow=options.debug)
    monkeypatch.setattr(interpreter_builder, "options", unchecked)


def patch_language_once_per_launch(monkeypatch):
    """Each call of a jitted helper, even `tl.sum`, would patch all of `triton.language` again."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    call = InterpretedFunction.__call__
    patched_modules = set()

    def launch(self, *arguments, **keywords):
        patched_modules.clear()
        patched_modules.add(self.fn.__module__)
        return run(self, *arguments, **keywords)

    def call_helper(self, *arguments, **keywords):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **keywords)
        patched_modules.add(self.fn.__module__)
        return call(self, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_helper)


def patch_interpreter(monkeypatch):
    skip_unused_overflow_checks(monkeypatch)
    patch_language_once_per_launch(monkeypatch)
