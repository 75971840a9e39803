"""A folder of C that runs one artifact: the library's own sources, the artifact, and a `main`."""

import hashlib
import re
from pathlib import Path

import jinja2

from ...runtime import HdccError, Model, Program
from ...runtime.fast.native import PREFIX
from ...runtime.files import WHOLE_MODEL, check_output, replacing
from ...runtime.format.model_file import COMPILED_MODEL
from ..cli.terminal import warn
from .text_tables import NO_TOKEN, text_tables

BYTES_PER_LINE = 23
MODEL_HEADERS = "characters.h", "tokenizer.h", "reading.h", "settings.h"
IN_THE_WAY = (
    "{} exists, and is not what this export would write: "
    "choose another folder, or replace it with --force"
)
LINKED_NAME = re.compile(r"\bhdcc_\w+(?=\()|(?<=#define KERNEL_SET )\w+")
DEFINITION = re.compile(rb"^\w.*\bhdcc_\w+\([^;]*?\{$", re.MULTILINE)


def name_for(folder: Path) -> str:
    """A C identifier made of the folder's name, so that two exports differ by default."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", folder.resolve().name).strip("_")[:64]
    return name if name[:1].isalpha() else f"mesh_{name}".rstrip("_")


def export(program: Program | Model, folder: Path, name: str, force: bool = False) -> list[str]:
    """Write the files, and return their names. No text from the artifact appears in them.

    A mesh becomes C. A whole model stays a file, which the program is given when it runs; only
    its tokenizer and template become C, as numbers.
    """
    if not re.fullmatch(r"[A-Za-z][0-9A-Za-z_]{0,79}", name):
        raise HdccError(f"the name must be a letter, then letters, digits or _; not {name!r}")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )

    def render(template: str, **fields: object) -> str:
        return templates.get_template(f"{template}.jinja").render(name=name, **fields)

    sources = PREFIX / "src"
    paths = sorted(sources.rglob("*.[ch]"))
    code = {path.relative_to(sources).as_posix(): path.read_text("utf-8") for path in paths}
    symbols = sorted({symbol for text in code.values() for symbol in LINKED_NAME.findall(text)})
    code["hdcc.h"] = render("hdcc.h", symbols=symbols, header=code["hdcc.h"])
    whole = isinstance(program, Model)
    code["main.c"] = render("model_main.c" if whole else "main.c")
    code |= {header: render(header) for header in MODEL_HEADERS if whole}
    _refuse_another_library(folder, code)
    copies_model = isinstance(program, Model) and not _holds(folder / WHOLE_MODEL, program)
    if copies_model and folder.exists():
        check_output(folder / WHOLE_MODEL, COMPILED_MODEL)
        if not force and (folder / WHOLE_MODEL).exists():
            raise HdccError(IN_THE_WAY.format(folder / WHOLE_MODEL))
    if isinstance(program, Model):
        tables = text_tables(program)
        fields = {"digest": bytes.fromhex(program.digest), "no_token": NO_TOKEN}
        data = {"text_tables.h": render("text_tables.h", text=tables, **fields)}
        if tables.no_text or (program.text.template and tables.no_chat):
            task = "take text" if tables.no_text else "chat"
            warn(f"the exported program cannot {task}: {tables.no_chat}")
    else:
        lines = (
            "\\x" + program.data[at : at + BYTES_PER_LINE].hex(" ").replace(" ", "\\x")
            for at in range(0, len(program.data), BYTES_PER_LINE)
        )
        data = {
            f"{name}_artifact.h": render("artifact.h", width=program.width, digest=program.digest),
            f"{name}_artifact.c": render("artifact.c", lines=lines),
        }

    files = {file: text.encode() for file, text in code.items()}
    files |= {file: _with_checksum(text.encode()) for file, text in data.items()}
    for file, content in files.items():
        if not force and (path := folder / file).exists():
            old = path.read_bytes()
            if old != content and not (file in data and _is_unedited(old)):
                raise HdccError(IN_THE_WAY.format(path))
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / file) as output:
            output.write(content)
    if copies_model:
        program.save(folder / WHOLE_MODEL)
    return sorted([*files, *[WHOLE_MODEL] * whole])


def _with_checksum(content: bytes) -> bytes:
    """The last line lets a later export tell its own file from one that a user has edited."""
    checksum = hashlib.sha256(content).hexdigest()[:16]
    return content + f"/* Checksum of the lines above: {checksum} */\n".encode()


def _is_unedited(content: bytes) -> bool:
    return content == _with_checksum(content[: -len(_with_checksum(b""))])


def _holds(path: Path, model: Model) -> bool:
    """Whether the file is this model, whole and undamaged."""
    if not (path.is_file() and path.stat().st_size == model.size):
        return False
    with path.open("rb") as file:
        return all(file.read(len(part)) == part for part in model.file.parts())


def _refuse_another_library(folder: Path, code: dict[str, str]) -> None:
    """Sources that define the library's functions a second time would break `cc *.c`."""
    others = (path for path in sorted(folder.glob("*.c")) if path.name not in code)
    if stale := [path.name for path in others if DEFINITION.search(path.read_bytes())]:
        raise HdccError(
            f"{folder} holds sources of another version of the library, which would not build with "
            f"this one: choose another folder, or first remove {' '.join(stale)}"
        )
