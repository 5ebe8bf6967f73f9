"""Optional libraries."""

import importlib
from typing import Any

from minitorch_ut.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]} ({error}); "
            f'run `pip install ".[{extra}]"` in the minitorch_ut checkout'
        ) from None
