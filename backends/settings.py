"""Process-wide choices that change which kernels run. Each is part of a captured graph's key."""

from dataclasses import dataclass


@dataclass
class Settings:
    deterministic: bool = False
    allow_tf32: bool = False
    fuse: bool = True
    # Graphs of an earlier era are out of date, whatever their modules are.
    era: int = 0


settings = Settings()
