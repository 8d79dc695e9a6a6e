"""Empty modules in place of packages that a peer imports and never uses on a CPU."""

import importlib.abc
import importlib.machinery
import sys
import types


class _Anything(type):
    """A class whose every public attribute is another such class, so it serves as a base, a type or a constant."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (_Unused,), {})


class _Unused(metaclass=_Anything):
    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, decorated):
        return decorated

    def __class_getitem__(cls, item):
        return cls


class Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _Anything(name, (_Unused,), {"__module__": self.__name__}))
        return getattr(self, name)


def add(*names):
    """Make these modules importable, but no others below them. A parent comes before its children."""
    for name in names:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = Placeholder(name)
        module.__path__, module.__spec__ = [], importlib.machinery.ModuleSpec(name, None)
        if parent in sys.modules:
            setattr(sys.modules[parent], child, module)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For the end of `sys.meta_path`: gives one package whatever it cannot import from some others."""

    def __init__(self, importer, packages):
        self.importer, self.packages = f"{importer}.", tuple(f"{name}." for name in packages)

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        # Anyone else is probing for an optional package, and must find it missing.
        if f"{name}.".startswith(self.packages) and f"{frame.f_globals['__name__']}.".startswith(self.importer):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return Placeholder(spec.name)

    def exec_module(self, module):
        pass
