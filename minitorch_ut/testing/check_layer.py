"""check_layer."""


def check_layer() -> None:
    raise NotImplementedError
