"""Optional libraries."""

import importlib
from typing import Any

from minitorch_ut.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing(purpose, f"{module.partition('.')[0]} ({error})", extra) from None


def missing(purpose: str, needed: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f'{purpose} needs {needed}; run `pip install ".[{extra}]"` in the minitorch_ut checkout'
    )
