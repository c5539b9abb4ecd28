import random
import tracemalloc

import pytest
import yaml

from flox.core.errors import SettingsError
from flox.core.yaml.reading import read_yaml


@pytest.fixture(params=["", "#" * 70_000], ids=["short file", "long file"])
def read(request):
    """A long file is read by libyaml."""
    return lambda value: read_yaml(f"é: 1\r\nkey: {value}\n{request.param}", "f").plain()["key"]


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("1e-3", 0.001),
        ("-.5", -0.5),
        ("0e5", 0.0),
        ("010", 10),
        ("1_000", 1000),
        ("1:30", "1:30"),
        ("2030-01-01", "2030-01-01"),
        ("Yes", True),
        ("'no'", "no"),
        ("!!str 5", "5"),
        ("~", None),
        ("None", None),
        ("none", "none"),
        ("[None, Mild, Severe]", ["None", "Mild", "Severe"]),
        ("[None, 28, 28]", [None, 28, 28]),
        ("[null, l2]", [None, "l2"]),
        ("1.2.3", "1.2.3"),
        ("9" * 5000, "9" * 5000),
        ("0,1", "0,1"),
        ("{clip_norm: 1.000}", {"clip_norm": 1.0}),
        ("{discount: 1.000, step_size: 1.000}", {"discount": 1.0, "step_size": 1.0}),
        ("128,256", "128,256"),
        ("'1,000'", "1,000"),
        ("[784,128,10]", [784, 128, 10]),
        ("[784,100,10]", [784, 100, 10]),
        ("[50,100]", [50, 100]),
        ("[4,128]", [4, 128]),
        ("[64,32, 10]", [64, 32, 10]),
        ("[1,0,0.5]", [1, 0, 0.5]),
        ("[01,02,03]", [1, 2, 3]),
        ("[1, 000]", [1, 0]),
        ("[0.1,0.9, 0.2,0.8]", [0.1, 0.9, 0.2, 0.8]),
        ("[yes, no]", [True, False]),
        ("[se, 'no', false]", ["se", "no", False]),
        ("{a: 1,b: , c: ~,}", {"a": 1, "b": None, "c": None}),
        ("{<<: [{a: 1}, {a: 2, b: 2}], <<: {b: 2, c: 3}, c: 4}", {"a": 1, "b": 2, "c": 4}),
    ],
    ids=lambda value: f"{value}"[:20],
)
def test_values_mean_what_was_typed(read, typed, value):
    assert repr(read(typed)) == repr(value)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("{num_samples: 1,000}", "1,000 has a comma"),
        ("{num_samples: 1, 000}", "1,000 has a comma"),
        ("{num_samples: 2,500, epochs: 2}", "2,500 has a comma"),
        ("{num_samples: 1.000}", "1.000 could mean 1 or 1000"),
        ("{batch_size: 2.000}", "2.000 could mean 2 or 2000"),
        ("{epochs: 1.000}", "1.000 could mean 1 or 1000"),
        ("{min_endpoints: 1.000}", "1.000 could mean 1 or 1000"),
        ("{mu: 0,5}", "0,5 has a comma"),
        ("{city: Boston, MA}", "'MA' stands alone"),
        ("{hidden: (64, 32)}", "put a list in [brackets]"),
        ("{evaluate}", "Write `key: value`"),
        ("{epochs 2}", "Write `key: value`"),
        ("{a:1}", "write `a: 1`"),
        ("{a=1}", "write `a: 1`"),
        ("{a: 1, a: 2}", "'a' is repeated"),
        ("{<<: {a: 1}, <<: {a: 2}}", "gives 'a' two values"),
        ("0,01", "0,01 has a comma"),
        ("1,500,000", "has a comma"),
        ("[1,000]", "1,000 would be read as two numbers"),
        ("[1,500]", "1,500 would be read as two numbers"),
        ("[800, 12,500]", "12,500 would be read as two numbers"),
        ("[0.1, 0,01]", "0,01 would be read as two numbers"),
        ("[0,5, 0,25]", "0,5 would be read as two numbers"),
        ("[(1, 2), (3, 4)]", "no tuples"),
        ("[se, no, dk]", "Write 'no' in quotes, or false"),
        ("12e3456", "out of the range"),
        ("1e-400", "out of the range"),
        ("*npy", "no anchor above"),
        ("&a [*a]", "refers to itself"),
    ],
)
def test_what_yaml_would_misread_is_refused_with_its_line(read, typed, message):
    with pytest.raises(SettingsError) as raised:
        read(typed)
    assert str(raised.value).startswith("f, line 2: ")
    assert message in str(raised.value)


def test_what_is_doubtful_as_a_value_is_fine_as_a_name():
    entries = read_yaml("[se, no]", "f").items() + read_yaml("- 12e3456\n- 1,000", "f").items()
    assert [entry.text() for entry in entries] == ["se", "no", "12e3456", "1,000"]


@pytest.mark.parametrize("flow", [True, False, None])
def test_what_pyyaml_writes_is_read_back(flow):
    rng, made = random.Random(0), []

    def value(depth):
        if made and rng.random() < 0.1:
            return rng.choice(made)  # Written as an alias.
        if not depth or rng.random() < 0.3:
            return rng.choice([0, 1000, -0.01, 1e-8, True, None, "no", "a, b", "é: #", "", "007"])
        items = [value(depth - 1) for _ in range(rng.randrange(5))]
        made.append(items if rng.random() < 0.5 else {f"k{i}": v for i, v in enumerate(items)})
        return made[-1]

    document = [value(3) for _ in range(30)]
    assert read_yaml(yaml.safe_dump(document, default_flow_style=flow), "f").plain() == document


def doubling(first, step):
    return "\n".join([f"a0: &a0 {first}", *(step.format(n, n - 1) for n in range(1, 45))])


LONG = "x" * 50_000
TOO_MUCH = {
    "aliases to a long text": (f"a: &a {LONG}\nb: [{'*a,' * 90_000}]", "16,000,000 characters"),
    "aliases as keys": (f"a: &a {LONG[:999]}\nb: [{'{*a : 1},' * 17_000}]", "000 characters"),
    "doubled lists": (doubling("[x]", "a{0}: &a{0} [*a{1}, *a{1}]"), "500,000 values"),
    "doubled merges": (doubling("{k: 1}", "a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"), "500,000 values"),
    "brackets": ("[" * 200 + "]" * 200 + "#" * 70_000, "100 levels"),
    "dashes": ("- " * 20_000, "100 levels"),
    "nested aliases": (doubling("x", "a{0}: &a{0} [[[*a{1}]]]"), "100 levels"),
    "a long key": (f"? {LONG}\n: [1]", "1,000 characters"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_past_a_limit_nothing_large_is_made(kind):
    text, limit = TOO_MUCH[kind]
    tracemalloc.start()
    try:
        with pytest.raises(SettingsError, match=f"past the limit of .*{limit}"):
            read_yaml(text, "f")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_long_keys_are_not_copied_for_each_value_below_them():
    entry = read_yaml(f"{{{LONG[:999]}: " * 20 + "[1, 2]" + "}" * 20, "f")
    for _ in range(20):
        (entry,) = entry.mapping().values()
    assert len(entry.items()[0].key_path) <= 200
