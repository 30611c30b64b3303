"""Takes out of Triton's interpreter some work that has no effect, and most of its time with it."""

import dataclasses
import functools
import inspect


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


def describe_each_type_once(monkeypatch):
    """Each operation would build its result's type and shape anew, and a table of NumPy's types."""
    import triton.language as tl
    from triton.runtime import interpreter

    init_block_type = tl.block_type.__init__
    init_tensor = tl.tensor.__init__
    get_np_dtype = interpreter._get_np_dtype
    block_types = {}
    tensors = {}
    np_dtypes = {}

    def new_block_type(self, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in block_types:
            init_block_type(self, element_ty, shape)
            block_types[key] = vars(self).copy()
        vars(self).update(block_types[key])

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def np_dtype(type):
        if type.name not in np_dtypes:
            np_dtypes[type.name] = get_np_dtype(type)
        return np_dtypes[type.name]

    monkeypatch.setattr(tl.block_type, "__init__", new_block_type)
    monkeypatch.setattr(tl.tensor, "__init__", new_tensor)
    monkeypatch.setattr(interpreter, "_get_np_dtype", np_dtype)


def list_each_namespace_once(monkeypatch):
    """Each launch would search `triton.language` for its builtins, once for each jitted module."""
    import triton.language as tl
    from triton.runtime import interpreter

    @functools.cache
    def names_in(namespace):
        members = inspect.getmembers(namespace)
        return [name for name, member in members if tl.core.is_builtin(member) or _is_patch(member)]

    def patch_builtins(namespace, builder, scope):
        for name in names_in(namespace):
            if tl.core.is_builtin(member := getattr(namespace, name)):
                interpreter._patch_attr(namespace, name, member, builder, scope)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)


def _is_patch(member):
    return getattr(member, "__module__", None) == "triton.runtime.interpreter"


def patch_interpreter(monkeypatch):
    describe_each_type_once(monkeypatch)
    list_each_namespace_once(monkeypatch)
    skip_unused_overflow_checks(monkeypatch)
    patch_language_once_per_launch(monkeypatch)
