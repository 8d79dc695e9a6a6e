"""The public names, as the API reference and the command line give them. Run this file to print them."""

import dataclasses
import enum
import inspect
import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

import typer

from shardbook.cli.main import app

REFERENCE = Path(__file__).resolve().parents[1] / "docs/reference/api.md"
ENTRY = re.compile(r"^\.\. (\w+):: ([\w.]+).*(?:\n +:members:(.*))?", re.MULTILINE)


class Entry(NamedTuple):
    name: str
    members: list[str] | str | None  # "" for all of them
    shows_parameters: bool


def documented():
    """The entries of the API reference."""
    for entry in ENTRY.finditer(REFERENCE.read_text()):
        directive, name, members = entry.groups()
        if directive.endswith("module"):
            module = name
        else:
            yield Entry(f"{module}.{name}", members and re.findall(r"\w+", members), "()" not in entry[0])


def spelled(name, thing):
    """A name with its parameters. Defaults and types are left out: only spellings are pinned."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, BaseException | enum.Enum)):
        return name
    empty = inspect.Parameter.empty
    parameters = [
        parameter.replace(annotation=empty, default=empty if parameter.default is empty else ...)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=")


def python_names():
    for name, members, shows_parameters in documented():
        thing = pkgutil.resolve_name(name)
        line = spelled(name, thing) if shows_parameters else name
        report = getattr(thing, "__annotations__", {}).get("return")
        if name.count(".") == 1 and dataclasses.is_dataclass(report) and name != "shardbook.open":
            line += " -> " + ", ".join(field.name for field in dataclasses.fields(report))  # the keys of --json
        yield line
        if members == "":
            members = sorted(member for member in vars(thing) if member[0] != "_" and _is_shown(thing, member))
        for member in members or []:
            yield spelled(f"{name}.{member}", _method(thing, member))


def _method(owner, member):
    return method if inspect.isroutine(method := getattr(owner, member, None)) else None


def _is_shown(owner, member):
    value = getattr(owner, member)
    return isinstance(value, enum.Enum) or ((_method(owner, member) or isinstance(value, property)) and value.__doc__)


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        spellings = ["/".join(parameter.opts + parameter.secondary_opts) for parameter in command.params]
        yield " ".join(["$ shardbook", name, *spellings])


if __name__ == "__main__":
    print(*sorted([*command_lines(), *python_names()]), sep="\n")
