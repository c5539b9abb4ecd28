import numpy as np
import pytest

from flox.core.errors import DataError, SettingsError
from flox.datasets.partitions import METHODS, partition

Y = np.arange(1000) % 10


def shares(y=Y, **options):
    return [rows.tolist() for rows in partition(y, **options).endpoints]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("alpha", [1e-300, 1e-3, 0.5, 1e9])
@pytest.mark.parametrize(
    ("rows", "endpoints", "test_fraction"),
    [(1, 1, 0), (7, 7, 0), (10, 8, 0.2), (103, 4, 0.1), (1000, 300, 0)],
)
def test_each_row_is_used_once_and_no_endpoint_is_empty(
    method, alpha, rows, endpoints, test_fraction
):
    for seed in range(3):
        dealt = partition(
            Y[:rows],
            endpoints=endpoints,
            method=method,
            alpha=alpha,
            test_fraction=test_fraction,
            seed=seed,
        )
        assert len(dealt.endpoints) == endpoints
        assert min(map(len, dealt.endpoints)) >= 1
        assert len(dealt.test) == round(rows * test_fraction)
        assert sorted(np.concatenate([*dealt.endpoints, dealt.test])) == list(range(rows))


def test_iid_shares_are_equal_and_mixed_even_if_the_rows_are_sorted():
    y = np.sort(Y)
    dealt = shares(y, endpoints=3)
    assert [len(rows) for rows in dealt] == [334, 333, 333]
    assert all(len(set(y[rows])) == 10 for rows in dealt)


@pytest.mark.parametrize("alpha", [0.05, 0.5, 20])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    classes, size, endpoints = 300, 200, 5
    y = np.arange(classes * size) % classes
    dealt = shares(y, endpoints=endpoints, method="dirichlet", alpha=alpha)
    counts = np.array([np.bincount(y[rows], minlength=classes) for rows in dealt])
    p, total = 1 / endpoints, alpha * endpoints
    dirichlet_multinomial = size * p * (1 - p) * (size + total) / (1 + total)
    assert counts.var() == pytest.approx(dirichlet_multinomial, rel=0.15)


@pytest.mark.parametrize("per_endpoint", [1, 2])
def test_a_shard_holds_one_class(per_endpoint):
    dealt = shares(endpoints=10 // per_endpoint, method="shards", shards_per_endpoint=per_endpoint)
    assert {len(set(Y[rows])) for rows in dealt} == {per_endpoint}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "y", [Y[:, None], Y.astype(">f4"), np.eye(10, dtype=bool)[Y], np.array(list("abcdefghij"))[Y]]
)
def test_the_spelling_of_labels_changes_nothing(method, y):
    assert shares(y, endpoints=4, method=method) == shares(endpoints=4, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_the_seed_decides(method):
    first, again, other = (shares(endpoints=4, method=method, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_test_rows_do_not_depend_on_the_method():
    held_out = [
        partition(Y, endpoints=count, method=method, test_fraction=0.1).test.tolist()
        for count, method in enumerate(METHODS, start=2)
    ]
    assert held_out[0] == held_out[1] == held_out[2]


def test_a_tiny_test_fraction_still_holds_out_a_row():
    assert len(partition(Y, endpoints=2, test_fraction=1e-9).test) == 1


@pytest.mark.parametrize("method", ["dirichlet", "shards"])
@pytest.mark.parametrize("y", [Y / 7, np.stack([Y / 7, Y / 3], axis=1)])
def test_continuous_labels_can_only_be_split_iid(method, y):
    assert len(shares(y, endpoints=2)) == 2
    with pytest.raises(DataError, match=f"'{method}' needs classes.*continuous"):
        partition(y, endpoints=2, method=method)


def test_more_endpoints_than_rows():
    with pytest.raises(DataError, match=r"5 rows \(after 5 are held out.*over 6 endpoints"):
        partition(Y[:10], endpoints=6, test_fraction=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoints": 0}, "endpoints must be"),
        ({"method": "dirichlit"}, "Did you mean 'dirichlet'"),
        ({"alpha": 0}, "alpha must be"),
        ({"shards_per_endpoint": 1.5}, "shards_per_endpoint must be"),
        ({"test_fraction": 20}, "test_fraction must be a number of at least 0 and below 1"),
        ({"test_fraction": -0.1}, "test_fraction must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises(SettingsError, match=message):
        partition(Y, **{"endpoints": 2, **options})
