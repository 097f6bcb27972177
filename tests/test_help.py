"""`help()` explains every argument of the registered classes and of the public interface, under `Args:`."""

import importlib
import inspect
import re

import mmengine.registry
import mmpretrain.registry

from rcd_mm.osr.scores import SCORES

PUBLIC_MODULES = (
    "rcd_mm",
    "rcd_mm.apis.configs",
    "rcd_mm.apis.runs",
    "rcd_mm.datasets",
    "rcd_mm.models.backbones.choice",
    "rcd_mm.models.heads.base",
    "rcd_mm.osr.metrics",
    "rcd_mm.osr.outputs",
    "rcd_mm.osr.scores",
    "rcd_mm.osr.thresholds",
    "rcd_runtime",
)


def is_ours(thing):
    return callable(thing) and getattr(thing, "__module__", "").startswith(("rcd_mm.", "rcd_runtime."))


def registered():
    registries = [*vars(mmengine.registry).values(), *vars(mmpretrain.registry).values()]
    tables = [SCORES, *(each.module_dict for each in registries if isinstance(each, mmengine.Registry))]
    return [part for table in tables for part in table.values()]


def exported(module_name):
    """What `help(module)` lists: its `__all__`, or else the public names that it defines."""
    module = importlib.import_module(module_name)
    own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module_name]
    return [getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")]


def methods(kind):
    """Those that have `Args:`, which marks a method as public, here as in the manual's reference."""
    bases = filter(is_ours, kind.__mro__)
    members = [getattr(base, name) for base in bases for name in vars(base) if name != "__init__"]
    return [each for each in members if inspect.isroutine(each) and "Args:" in (each.__doc__ or "")]


def explained(docstring):
    """The names that have some text under `Args:`. One entry may explain several, as `low, high: ...` does."""
    sections = re.findall(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(docstring or ""), re.MULTILINE)
    entries = re.findall(r"^ {4}([\w*][\w*, ]*)(?:\(.*\))?:\s+\S", "\n".join(sections), re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def unexplained(thing):
    """A class's `*args` and `**kwargs` stand for its base's arguments, and its bases' docstrings count."""
    if not inspect.isclass(thing):
        return set(inspect.signature(thing).parameters) - {"self"} - explained(inspect.getdoc(thing))
    arguments, known = set(), set()
    for kind in thing.__mro__:
        known |= explained(kind.__doc__) | explained(kind.__init__.__doc__)
    for kind in thing.__mro__:
        if constructor := vars(kind).get("__init__") or vars(kind).get("__new__"):
            if not (is_ours(kind) and inspect.isfunction(constructor := getattr(constructor, "__func__", constructor))):
                break
            _self, *parameters = inspect.signature(constructor).parameters.values()
            named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            arguments |= {each.name for each in named}
            if named == parameters:
                break
    return arguments - known


def interface():
    things = registered() + [thing for module in PUBLIC_MODULES for thing in exported(module)]
    things += [method for kind in filter(inspect.isclass, things) for method in methods(kind)]
    return {f"{thing.__module__}.{thing.__qualname__}": thing for thing in things if is_ours(thing)}


def test_help_explains_every_argument():
    things = interface()
    found = {thing.__name__ for thing in things.values()}
    assert found >= {"fit", "predict", "serve", "RCDClassifier", "RCDTrainLoop", "Energy", "OSRMetric", "LoadPhoto"}
    gaps = [f"{name}: {', '.join(sorted(lacks))}" for name, thing in things.items() if (lacks := unexplained(thing))]
    assert not gaps, "These arguments have no entry under `Args:`\n" + "\n".join(gaps)


def test_a_missing_entry_is_found_even_behind_kwargs():
    class Base:
        def __init__(self, low, high, mentioned, empty):
            """A range, and `mentioned`.

            Args:
                low, high: The bounds, which are
                    mentioned: here too.
                empty:
            """

    class Part(Base):
        def __init__(self, own, **kwargs):
            super().__init__(**kwargs)

    Base.__module__ = Part.__module__ = "rcd_mm.example"
    assert unexplained(Part) == {"own", "mentioned", "empty"}
    assert unexplained(Base.__init__) == {"mentioned", "empty"}
