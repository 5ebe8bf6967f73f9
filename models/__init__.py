"""Ready models, made of public layers only."""

from minitorch_ut.models.gpt import GPT, GPTConfig

__all__ = ["GPT", "GPTConfig"]
