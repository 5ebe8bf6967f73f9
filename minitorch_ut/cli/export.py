"""Write a run's model and tokenizer as a folder that transformers loads."""

import argparse

from minitorch_ut.cli.terminal import printable
from minitorch_ut.models import from_pretrained, load_tokenizer, save_pretrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run, for its best checkpoint; or one file")
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in FOLDER")


def run(options: argparse.Namespace) -> int:
    model, tokenizer = from_pretrained(options.source), load_tokenizer(options.source)
    save_pretrained(model, tokenizer, options.folder, overwrite=options.overwrite)
    print(f"wrote {printable(options.folder)}")
    return 0
