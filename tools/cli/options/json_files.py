"""JSON files that commands read and write: schemas and receipts."""

import json
from pathlib import Path
from typing import Any

from ....runtime import HdccError
from ....runtime.files import Kind

MAX_SIZE = 1 << 26


def read_json_file(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_SIZE + 1)
    if len(data) > MAX_SIZE:
        raise HdccError(f"{path} has over {MAX_SIZE:,} bytes, which is too many for JSON here")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise HdccError(f"{path} is not JSON: {error}") from None


def _is_receipt(path: Path) -> bool:
    try:
        found = read_json_file(path)
    except HdccError:
        return False
    return isinstance(found, dict) and "logits_sha256" in found


RECEIPT = Kind("a receipt", _is_receipt)
