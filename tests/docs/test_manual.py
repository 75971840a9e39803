"""The manual's links lead somewhere, and the paths, options and names that it gives exist."""

import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hdcc.tools.cli.app import build
from typer.main import get_command

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
CODE = re.compile(r"^```\w*\n(.*?)^```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^:)#]*)#?([\w-]*)\)", CODE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_commands_have_only_options_that_exist():
    commands, checked = get_command(build()).commands, 0
    for page in PAGES:
        code = "".join(CODE.findall(page.read_text())).replace("\\\n", " ")
        for name, rest in re.findall(r"(?:^| )hdcc ([a-z]+)\b(.*)", code, re.M):
            known = {word for p in commands[name].params for word in (*p.opts, *p.secondary_opts)}
            given = {word for word in shlex.split(rest, comments=True) if word.startswith("-")}
            assert given <= known, f"{page.name}: hdcc {name}{rest}"
            checked += 1
    assert checked > 30


def test_the_architecture_names_only_paths_that_exist():
    quoted = re.findall(r"`([^`]*)`", CODE.sub("", ARCHITECTURE.read_text()))
    paths = [own for own in quoted if re.fullmatch(r"\S*[./]\S*", own)]
    assert len(paths) > 30
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_names_in_python_exist():
    text = "".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"`(?:with )?(hdcc(?:\.\w+){2,})", text))
    for module, imported in re.findall(r"^from (hdcc\S*) import (.*)", text, re.M):
        names.update(f"{module}.{name}" for name in imported.split(", "))
    assert len(names) > 20
    for name in names - {"hdcc.tools.harness"}:  # That needs an extra, and has tests of its own.
        resolve_name(name)
