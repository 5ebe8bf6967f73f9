import numpy as np
import pytest

from minitorch_ut.errors import Error
from minitorch_ut.training import data

TEXT = "café au lait\nsecond line\n"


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
def test_text_as_people_save_it(tmp_path, saved, encoding):
    path = tmp_path / "text"
    path.write_bytes(saved)
    assert data.read_text(path, encoding) == TEXT


@pytest.mark.parametrize(("before", "offset"), [(b"", 3), (b"\xef\xbb\xbf" + b"a" * 99999, 100005)])
def test_text_that_is_not_utf8(tmp_path, before, offset):
    path = tmp_path / "latin.txt"
    path.write_bytes(before + bytes.fromhex("63 61 66 E9"))
    message = f"latin.txt .*0xE9 at offset {offset}.*save it as UTF-8, or pass --encoding"
    with pytest.raises(Error, match=message):
        data.read_text(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("abcd", "needs 5 tokens in the training part, found 3"),
        ("", "needs 5 tokens in the training part, found 0"),
        ("a" * 40, "needs 5 tokens in the held-out tenth, found 4.*give 41 bytes"),
    ],
)
def test_too_little_text(text, message):
    with pytest.raises(Error, match=message):
        data.make_corpus([text], context=4)


def test_the_last_tenth_is_held_out():
    corpus = data.make_corpus(["a" * 17, "", "é" * 9, "wxyz"], context=4)
    assert corpus.train.tobytes() == ("a" * 17 + "\n" + "é" * 9).encode()
    assert corpus.held_out.tobytes() == b"\nwxyz"


def test_random_batches_reach_both_ends():
    inputs, targets = next(data.random_batches(np.arange(10, dtype=np.uint8), 200, 4, seed=0))
    assert (targets == inputs + 1).all()
    assert (inputs.min(), targets.max()) == (0, 9)


@pytest.mark.parametrize("length", [5, 25, 26, 50])
def test_evaluation_predicts_every_token_once(length):
    tokens = np.arange(length, dtype=np.uint8)
    inputs, targets = np.concatenate(list(data.evaluation_batches(tokens, 3, 4)), axis=1)
    counted = targets != data.IGNORED
    assert targets[counted].tolist() == list(range(1, length))
    assert (inputs[counted] + 1 == targets[counted]).all()
    assert len(list(data.evaluation_batches(tokens, 3, 4, limit=1))) == 1
