import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import init, layers
from tests.helpers import assert_close, assert_equal


@pytest.mark.parametrize(
    ("fill", "options", "variance"),
    [
        (init.normal_, {"std": 3}, lambda *_: 9),
        (init.uniform_, {"a": -3, "b": 3}, lambda *_: 3),
        (init.trunc_normal_, {}, lambda *_: 0.7737),
        (init.xavier_uniform_, {"gain": 2}, lambda inputs, outputs: 8 / (inputs + outputs)),
        (init.xavier_normal_, {}, lambda inputs, outputs: 2 / (inputs + outputs)),
        (init.kaiming_uniform_, {"a": 1}, lambda inputs, _: 1 / inputs),
        (init.kaiming_normal_, {"mode": "fan_out"}, lambda _, outputs: 2 / outputs),
    ],
)
def test_variances(fill, options, variance):
    for layer, fans in (
        (layers.Linear(300, 70), (300, 70)),
        (layers.Conv2d(20, 90, 3), (180, 810)),
    ):
        values = fill(layer.weight, **options).numpy()
        assert (values**2).mean() == pytest.approx(variance(*fans), rel=0.04)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_orthogonal(shape):
    values = init.orthogonal_(mt.Parameter(np.zeros(shape)), gain=2).numpy()
    assert_close(np.linalg.svd(values, compute_uv=False), [2, 2, 2])


def test_one_seed_fills_every_device_and_its_master(device, dtype):
    def filled(layer):
        mt.seed(1)
        return init.normal_(layer.weight)

    weight = filled(layers.Linear(3, 2).to(device, dtype))
    assert_equal(weight, filled(layers.Linear(3, 2)).numpy())
    assert (init.ones_(weight) * 1).sum().item() == 6
    with pytest.raises(mt.Error, match="two or more axes"):
        init.xavier_normal_(weight[0])
