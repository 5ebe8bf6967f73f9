"""Tests for an image model of your own: its blocks, the whole, and a short run."""

import numpy as np
import pytest

import minitorch_ut as mt
from examples import diffusion
from examples.diffusion import LAST_TIME, Block, UNet


@pytest.fixture
def rng():
    mt.seed(0)
    return np.random.default_rng(0)


@pytest.mark.parametrize("outputs", [16, 24])
def test_a_block(outputs, rng):
    x, time = rng.standard_normal((2, 16, 3, 5)), rng.standard_normal((2, 6))
    mt.check_layer(Block(16, outputs, time_width=6), x, time)


def test_the_whole_model(rng):
    images, times = rng.standard_normal((2, 3, 4, 6)), rng.integers(1, LAST_TIME + 1, 2)
    mt.gradcheck(UNet(3, [16, 24]), images, times)


def test_it_learns_to_draw_the_one_image_that_it_sees(rng):
    images, model = diffusion.shapes(1, side=8).repeat(16, 0), UNet(3, [16, 16])

    def error():
        return np.abs(diffusion.sample(model, (4, 3, 8, 8), steps=10) - images[:4]).mean()

    untrained = error()
    history = diffusion.train(model, images, steps=300, batch_size=16, lr=1e-2)
    assert history[-1]["train_loss"] < history[0]["train_loss"] / 4
    assert error() < untrained / 4


def test_it_saves_a_picture_of_its_samples(tmp_path, monkeypatch):
    image = pytest.importorskip("matplotlib.image")
    small = diffusion.shapes(32, side=4)
    monkeypatch.setattr(diffusion, "shapes", lambda _: small)
    diffusion.main(["--steps", "2", "--width", "8", "--out", str(tmp_path / "samples.png")])
    # Four rows of eight framed samples, enlarged three times.
    picture = image.imread(tmp_path / "samples.png")
    assert picture.shape[:2] == (4 * 6 * 3, 8 * 6 * 3)
    assert picture[..., :3].std() > 0.1


def test_a_file_that_holds_no_images_is_refused(tmp_path):
    (path := tmp_path / "notes.txt").write_text("no images here")
    with pytest.raises(SystemExit, match=r"notes\.txt"):
        diffusion.main(["--images", str(path), "--out", str(tmp_path / "samples.png")])
    assert not (tmp_path / "samples.png").exists()
