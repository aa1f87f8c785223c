"""Prints the package's public signatures as JSON, for `released/signatures.json`.

Each name has its parameters, as they are written in a definition, or null if it is not called.
"""

import importlib
import inspect
import json
import pkgutil
import typing

import wholemem

SPECIAL = {"__init__", "__getitem__", "__setitem__", "__len__"}


def parameters(function):
    signature = inspect.signature(function)
    listed = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in listed):
            listed.append("*")
        listed.append(str(each.replace(annotation=each.empty, default=each.empty)))
        if each.default is not each.empty:
            listed[-1] += "=" + getattr(each.default, "__name__", repr(each.default))
    return listed


def is_ours(item):
    return getattr(item, "__module__", "").startswith("wholemem")


def members(kind):
    for base in reversed(kind.__mro__):
        if is_ours(base):
            yield from ((name, None) for name in vars(base).get("__annotations__", ()))
            yield from ((name, getattr(kind, name)) for name in vars(base))


def describe(path, item, found):
    found[path] = parameters(item) if inspect.isroutine(item) else None
    if not inspect.isclass(item):
        return
    for base in item.__mro__[1:]:
        if not base.__name__.startswith("_") and (is_ours(base) or base.__module__ == "builtins"):
            found[f"{path} is a {base.__name__}"] = None
    for name, member in members(item) if not issubclass(item, int) else ():
        if name in SPECIAL or not name.startswith("_"):
            found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else None


def signatures():
    found = {
        f"settings: {name}": None for name in typing.get_type_hints(wholemem._settings.Settings)
    }
    packages = pkgutil.walk_packages(wholemem.__path__, "wholemem.")
    for name in ["wholemem", *(each.name for each in packages if "._" not in each.name)]:
        module = importlib.import_module(name)
        defined = [
            key for key, item in vars(module).items() if getattr(item, "__module__", "") == name
        ]
        for key in getattr(module, "__all__", defined):
            if not key.startswith("_"):
                describe(f"{name}.{key}", getattr(module, key), found)
    return found


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(listed)}" for name, listed in sorted(signatures().items())
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
