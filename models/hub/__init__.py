"""Hugging Face's files: finding them, and translating configs and weights both ways."""
