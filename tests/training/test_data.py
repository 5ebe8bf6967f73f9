import itertools
from pathlib import Path

import numpy as np
import pytest

from minitorch_ut import files
from minitorch_ut.errors import Error
from minitorch_ut.training import corpus, text, windows

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text")

TEXT = "café au lait\nsecond line\n"
BYTES = corpus.Encoder(lambda pieces: np.frombuffer("".join(pieces).encode(), np.uint8), 256, "")


def read(*names, encoding="utf-8", encoder=BYTES):
    found = corpus.from_files(text.list_files(map(Path, names)), encoding, encoder)
    return (found.train.tobytes() + found.held_out.tobytes()).decode()


@pytest.mark.parametrize("piece_bytes", [4, 5, 1 << 16])
@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (b"\xef\xbb\xbf" + TEXT.encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
)
def test_text_as_people_save_it(saved, encoding, piece_bytes, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", piece_bytes)
    Path("saved").write_bytes(saved)
    assert read("saved", encoding=encoding) == TEXT


@pytest.mark.parametrize(("before", "offset"), [(b"", 3), (b"\xef\xbb\xbf" + b"a" * 99999, 100005)])
def test_text_that_is_not_utf8(before, offset):
    Path("latin.txt").write_bytes(before + bytes.fromhex("63 61 66 E9"))
    message = f"latin.txt .*0xE9 at offset {offset}.*save it as UTF-8, or pass --encoding"
    with pytest.raises(Error, match=message):
        read("latin.txt")
    assert not [x for x in files.cache_folder().rglob("*") if x.is_file()]


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        ("abcd", "needs 5 tokens in the training part, found 3"),
        ("", "needs 5 tokens in the training part, found 0"),
        ("a" * 40, "needs 5 tokens in the held-out tenth, found 4.*give 41 tokens"),
    ],
)
def test_too_little_text(whole, message):
    Path("short").write_text(whole)
    with pytest.raises(Error, match=message):
        corpus.from_files([Path("short")], "utf-8", BYTES).check_length(4)


def test_the_last_tenth_is_held_out():
    found = corpus.from_text("a" * 18 + "yz", BYTES)
    assert (found.train.tobytes(), found.held_out.tobytes()) == (b"a" * 18, b"yz")


def test_a_folder_is_its_visible_files_in_order_each_from_a_new_line():
    for name, content in {"b": "2", "a/z": "1\n", "c": "", "d": "3", ".git/x": "no"}.items():
        files.write_text(Path("books", name), content)
    assert read("books", "books/b") == "1\n2\n3\n2"
    Path("empty").mkdir()
    with pytest.raises(Error, match="empty holds no files"):
        read("empty")


def test_text_is_tokenized_once_and_again_when_it_changes():
    unusable = BYTES._replace(encode=None)
    assert read("text.txt") == read("text.txt", encoder=unusable)
    Path("text.txt").write_text("another text")
    assert read("text.txt") == "another text"
    (cached,) = files.cache_folder().rglob("*.tokens")
    cached.write_bytes(cached.read_bytes()[:-3])
    assert read("text.txt") == "another text"


def test_pieces_end_between_words(monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 20)
    pieces = list(text.join([text.read_text(Path("text.txt"))]))
    assert "".join(pieces) == Path("text.txt").read_text()
    assert len(pieces) > 20
    assert all(a[-1].isalpha() and b[0] == " " for a, b in itertools.pairwise(pieces))


def batches(tokens, starts, rows):
    found = corpus.from_text("", BYTES)
    return np.concatenate(list(windows.batches(found, tokens, starts, rows, 4)), axis=1)


def test_random_batches_reach_both_ends(rng):
    tokens = np.arange(10, dtype=np.uint8)
    inputs, targets = batches(tokens, windows.random_starts(tokens, 200, 4, rng), 200)
    assert (targets == inputs + 1).all()
    assert (inputs.min(), targets.max()) == (0, 9)


@pytest.mark.parametrize("length", [5, 25, 26, 50])
def test_evaluation_predicts_every_token_once(length):
    tokens = np.arange(length, dtype=np.uint8)
    inputs, targets = batches(tokens, windows.even_starts(tokens, 4, None), 3)
    counted = targets != windows.IGNORED
    assert targets[counted].tolist() == list(range(1, length))
    assert (inputs[counted] + 1 == targets[counted]).all()
    assert len(windows.even_starts(tokens, 4, 1)) == 1
