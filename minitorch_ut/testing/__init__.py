"""Checks that users run on their own layers and machines."""
