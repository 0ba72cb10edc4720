"""Describes what the package offers as a flat dict, and says what a later description has broken."""

import argparse
import dataclasses
import importlib
import inspect
import runpy
import sys
import typing
from unittest import mock

from bitnet_jax import config

COMMANDS = ("bitnet_jax", "experiments.run", "experiments.ablate", "experiments.probe")
SPECIAL_METHODS = {"__call__", "__len__", "__add__", "__enter__", "__exit__", "__iter__", "__getitem__"}


def describe_package(package):
    module, found = importlib.import_module(package), {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{package}.{name}"
        if inspect.isclass(value) and not typing.get_origin(value):
            found |= describe_class(path, value)
        else:
            found[path] = {"parameters": parameters(value)} if callable(value) and not typing.get_origin(value) else {}
    return found


def describe_class(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("bitnet_jax")]
    is_flax = any(base.__module__.startswith("flax") for base in cls.__mro__)
    added_by_flax = {"parent", "name", "scope", "setup"} if is_flax else set()
    if issubclass(cls, BaseException):
        found = {path: {"includes": [base.__name__ for base in cls.__mro__[1:-2]], "exit_status": cls.exit_status}}
    else:
        found = {path: {"parameters": parameters(cls, added_by_flax)}}
    if issubclass(cls, tuple):  # Callers unpack it, so even a new field breaks them.
        found[path]["fields"] = list(cls._fields)
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))} | fields
    attributes = []
    for name in sorted(names - added_by_flax):
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        member = None if name in fields else getattr(cls, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            found[f"{path}.{name}"] = {"parameters": parameters(member, {"self"})}
        else:  # A field and a property look the same to whoever reads them.
            attributes.append(name)
    found[path]["includes"] = found[path].get("includes", []) + attributes
    return found


def parameters(function, skipped=()):
    """As they are written in a `def`."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.name in skipped:
            continue
        if each.kind == each.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        word = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}.get(each.kind, each.name)
        words.append(word if each.default is each.empty else f"{word}={spelled(each.default)}")
    return words


def spelled(value):
    """A default, in words that stay the same when its class moves or gains a field."""
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if type(value).__module__.startswith("bitnet_jax"):
        is_default = not dataclasses.is_dataclass(value) or value == type(value)()
        return f"{type(value).__name__}()" if is_default else repr(value)
    return repr(value)


def describe_command(module):
    """Runs `python -m MODULE --help` as far as the parser."""
    parsers = []
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", lambda parser, file=None: parsers.append(parser)),
        mock.patch.object(sys, "argv", [module, "--help"]),
        mock.patch.object(sys, "unraisablehook", sys.unraisablehook),
        mock.patch.dict(sys.modules, {f"{module}.__main__": None}),
        mock.patch("signal.signal"),
    ):
        del sys.modules[f"{module}.__main__"]  # runpy warns if another test has imported it.
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ended:
            assert not ended.code
    return describe_parser(f"python -m {module}", *parsers)


def describe_parser(command, parser):
    # A new required argument would break every released command line, so these two lists may not grow.
    found = {command: {"positionals": [], "requires": []}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= describe_parser(f"{command} {name}", subparser)
        elif not action.option_strings:
            found[command]["positionals"].append(action.nargs or "1")
        elif action.dest != "help":
            found[command]["requires"] += action.option_strings[:1] if action.required else []
            flag = {"default": repr(action.default)}
            flag["takes"] = "nothing" if action.nargs == 0 else getattr(action.type, "__name__", "str")
            flag |= {"includes": list(action.choices)} if action.choices else {}
            found |= {f"{command} {name}": flag for name in action.option_strings}
    return found


def describe_config():
    found = {"presets": {"includes": list(config.presets())}}
    for key, default in config.flatten(config.Config()).items():
        section, name = key.split(".")
        hint = typing.get_type_hints(type(getattr(config.Config(), section)))[name]
        words = list(default) if hint == tuple[str, ...] else literals(hint)  # Free text takes its default's words.
        found[key] = {"default": repr(default)} | ({"includes": words} if words else {})
    return found


def literals(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [word for part in typing.get_args(hint) for word in literals(part)]


def breaks(released, current):
    """A line for each removal or change. Additions are free."""
    problems = []
    for name, facts in released.items():
        if name not in current:
            problems.append(f"{name} is gone")
            continue
        for kind, old in facts.items():
            new = current[name].get(kind)
            if new is None or not _KEEPS.get(kind, lambda old, new: old == new)(old, new):
                problems.append(f"{name}, {kind}: was {old}, is {new}")
    return problems


def accepts_old_calls(old, new):
    (old_positional, old_defaults), (new_positional, new_defaults) = _split(old), _split(new)
    is_kept = all(
        name in new_defaults and default in ("", new_defaults[name]) for name, default in old_defaults.items()
    )
    added_are_optional = all(new_defaults[name] or name[0] == "*" for name in new_defaults.keys() - old_defaults.keys())
    return new_positional[: len(old_positional)] == old_positional and is_kept and added_are_optional


def _split(words):
    pairs = [word.partition("=")[::2] for word in words]
    names = [name for name, _ in pairs]
    end = next((index for index, name in enumerate(names) if name[0] == "*"), len(names))
    return names[:end], {name: default for name, default in pairs if name != "*"}


_KEEPS = {
    "parameters": accepts_old_calls,
    # One or more values may become any number of them.
    "positionals": lambda old, new: (
        len(old) == len(new) and all(a == b or a + b == "+*" for a, b in zip(old, new, strict=True))
    ),
    "includes": lambda old, new: set(old) <= set(new),
    "requires": lambda old, new: set(new) <= set(old),
}
