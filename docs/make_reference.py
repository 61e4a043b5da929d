"""Write reference.md from the docstrings: python docs/make_reference.py"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pymc_bma

SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)


def signature(function: Any) -> str:
    """Without annotations, which the text explains better."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(plain)))


def markdown(thing: Any) -> Iterator[str]:
    """The paragraphs of a docstring in NumPy's style."""
    text, *sections = SECTION.split(inspect.getdoc(thing) or "")
    yield text.strip()
    for title, body in zip(sections[::2], sections[1::2]):
        if title == "Examples":
            code = re.sub(r"^(>>>|\.\.\.) ?| *# doctest:.*", "", body.strip(), flags=re.MULTILINE)
            yield f"```python\n{code}\n```"
        elif entries := re.findall(r"^(\S.*)\n((?: +.*\n?)+)", body, re.MULTILINE):
            rows = [(name, " ".join(text.split()).replace("|", r"\|")) for name, text in entries]
            yield f"| {title.lower()} | |\n|---|---|\n" + "\n".join(
                f"| `{name}` | {text} |" for name, text in rows
            )
        else:
            yield body.strip()


def entry(name: str, thing: Any, level: str = "##") -> Iterator[str]:
    yield f"{level} {name}"
    if inspect.isroutine(thing) and not isinstance(thing, cached_property):
        yield f"`{name}{signature(thing)}`"
    yield from markdown(thing)
    if inspect.isclass(thing):
        own = [base for base in thing.__mro__ if base.__module__.startswith("pymc_bma")]
        for member in dict.fromkeys(key for base in own for key in vars(base)):
            value = getattr(thing, member, None)
            documented = inspect.isroutine(value) or isinstance(value, property)
            if documented and not member.startswith("_") and inspect.getdoc(value):
                yield from entry(f"{name}.{member}", value, "###")


if __name__ == "__main__":
    names = sorted(pymc_bma.__all__, key=str.lower)
    parts = ["# Reference", "Made from the docstrings by `python docs/make_reference.py`."]
    parts.append(", ".join(f"[{name}](#{name.lower()})" for name in names))
    parts += [part for name in names for part in entry(name, getattr(pymc_bma, name))]
    page = "\n\n".join(filter(None, parts)) + "\n"
    Path(__file__).with_name("reference.md").write_text(page, encoding="utf-8")
