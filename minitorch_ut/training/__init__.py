"""Losses, optimizers, schedules, data, the training loop and its folder."""
