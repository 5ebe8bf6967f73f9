"""Process-wide choices that change which kernels run. Each is part of a captured graph's key."""

from dataclasses import dataclass


@dataclass
class Settings:
    deterministic: bool = False
    allow_tf32: bool = False


settings = Settings()
