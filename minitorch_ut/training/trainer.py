"""Trainer."""


class Trainer:
    pass
