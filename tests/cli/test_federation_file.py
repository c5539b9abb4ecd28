import codecs
import sys

import pytest

import flox
from flox.cli.federation_file import load
from flox.core.yaml.reading import MAX_FILE_BYTES

FILE = """\
rounds: 2
trainer: {type: delta, delta: 1e-3, size: 1}
config:
  learning_rate: 5E-2
endpoints:
  - name: a
    path_dir: données/a
  - name: b
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def read(content, *overrides):
        path = tmp_path / "f.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, overrides=overrides, output_dir=tmp_path / "run")

    return read


def members(file):
    return file.controller._federation.roster.members


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.encode("utf-16"),
        f"---\n{FILE}...\n",
        FILE.replace("type: delta", "type: DELTA"),
        FILE.replace("type: delta", "type: DeltaTrainer"),
        FILE + "strategy: FedAvg\nschedule: {retries: 0}\nselector:\n",
        FILE + "strategy: {type: fed_avg, aggregator: {type: Weighted-Mean}}\n",
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it_gives_the_same_run(read, tmp_path, content):
    file = read(content)
    run = file.controller.run(**file.run_options)
    assert run.weights["values"][0] == pytest.approx(0.002)
    settings = run.record["settings"]
    assert settings["config"] == {"learning_rate": 0.05}
    assert settings["endpoints"]["a"]["path_dir"] == str(tmp_path / "données" / "a")


@pytest.mark.parametrize(
    ("lines", "part", "expected"),
    [
        ("schedule: {type: asynchronous, buffer_size: 2}", "schedule", {"type": "Asynchronous"}),
        ("schedule: {balance: yes}", "schedule", {"type": "Synchronous", "balance": True}),
        ("selector: {type: oort, count: 1}", "selector", {"type": "OortSelector"}),
        ("strategy: {type: FedAvgM, momentum: .5}", "strategy", {"momentum": 0.5}),
        (
            "strategy: {type: flars, aggregator: {type: trimmed_mean, fraction: 0.1}}",
            "strategy",
            {"type": "Flars", "aggregator": {"type": "TrimmedMean", "fraction": 0.1}},
        ),
    ],
)
def test_strategies_and_schedules_are_named_by_their_classes(read, lines, part, expected):
    file = read(f"{FILE}{lines}\n")
    settings = file.controller.run(**file.run_options).record["settings"][part]
    assert {key: settings[key] for key in expected} == expected


def test_names_stay_text_and_anchors_merge(read):
    file = read(
        "trainer: delta\nendpoints:\n"
        "  - &first {name: 007, config: {epochs: 3}}\n"
        "  - {<<: *first, name: no}\n"
    )
    configs = {name: member.endpoint.config for name, member in members(file).items()}
    assert configs == {"007": {"epochs": 3}, "no": {"epochs": 3}}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rounds:", "round:", "line 1: round: unknown key 'round'. Did you mean 'rounds'?"),
        ("path_dir", "pathdir", "line 7: endpoints[0].pathdir: unknown key 'pathdir'. Did you"),
        ("size", "sise", "line 2: trainer.sise: unknown key 'sise'. Did you mean 'size'?"),
        (
            "delta,",
            "dleta,",
            "line 2: trainer.type: unknown trainer type 'dleta'. Did you mean 'delta'",
        ),
        ("config:", "rounds: 3\nconfig:", "line 3: rounds: the key 'rounds' is repeated (first: "),
        ("size: 1", "size: 1, size: 2", "line 2: trainer.size: the key 'size' is repeated"),
        ("name: b", "name: a", "line 8: endpoints[1].name: the endpoint name 'a' is repeated"),
        ("name: b", "path_dir: b", "line 8: endpoints[1]: the key 'name' is missing"),
        ("- name: b", "- b", "line 8: endpoints[1]: expected keys with values"),
        ("name: b", "{name: b, backend: locl}", "unknown backend 'locl'. Did you mean 'local'?"),
        ("name: b", "{name: b, backend: {workers: 1}}", "the key 'type' is missing. Choose from"),
        ("name: b", "{name: b, count: 0}", "endpoints[1].count: count must be a whole number"),
        ("name: b", "{name: b, count: 1e9}", "at most 100,000 endpoints"),
        ("name: b", "name: b-{index}", "{index} needs a `count`"),
        ("name: b", "{name: b-{index}, count: 2}", "put a value with {index} in quotes"),
        ("rounds: 2", "rounds: '2'", "not the text '2'"),
        ("rounds: 2", "rounds:\xa02", "Line 1 has a no-break space"),
        ("  learning", "  a:\n  \xa0\xa0learning", "line 5: config.learning_rate: the line is"),
        ("delta, delta: 1e-3, size: 1", "mlp, layers: [4, 1e12, 2]", "layers makes a model of"),
        ("rounds: 2", "rounds: many", "line 1: rounds: rounds must be a whole number"),
        ("size: 1", "size: -1", "line 2: trainer.size: size must be a whole number"),
        ("size: 1", "size:1", "write `size: 1`, with a colon and a space"),
        ("5E-2", "0,5", "line 4: config: learning_rate must be a number"),
        ("\n  learning_rate: 5E-2", " {num_samples: 1,000}", "line 3: config: 1,000 has a comma"),
        ("learning_rate: 5E-2", "mu: 0,01", "line 4: config.mu: 0,01 has a comma"),
        ("learning_rate: 5E-2", "tasks_per_endpoint: 1000000000", "past the limit of 10,000"),
        ("learning_rate: 5E-2", "threads: 1e9", "line 4: config: threads is 1000000000.0, which"),
        ("name: b", "{name: b, count: 999, config: {tasks_per_endpoint: 999}}", "998,002 tasks"),
        ("name: b", f"{{name: b, count: 9e4, config: {{a: {[0] * 99}}}}}", "1,000,000 values"),
        ("name: b", f"{{name: b, count: 9e4, config: {{a: {'x' * 9999}}}}}", "past the limit"),
        ("données/a", "x/" * 5000, "cannot be a path"),
        ("learning_rate", "seed", "line 4: config may not set 'seed'"),
        ("  learning", "\tlearning", "line 4: not valid YAML"),
        ("rounds: 2", "rounds: !!python/object/apply:int [1]", "is not supported"),
        ("config:", "---\nconfig:", "line 4: a second document starts here"),
        ("{type: delta, delta: 1e-3, size: 1}", "mlp", "trainer: the key 'layers' is missing"),
        ("type: delta", "type: 'none.py:make'", "there is no file"),
        ("rounds: 2", "test_data: nowhere", "nowhere/x_test.npy does not exist"),
        (FILE, "# nothing\n", "the file is empty"),
        (FILE, "a: &a [*a]", "refers to itself"),
        (FILE, "#" * (MAX_FILE_BYTES + 1), "larger than the limit of 2 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_place(read, old, new, message):
    with pytest.raises(flox.FloxError) as raised:
        read(FILE.replace(old, new))
    assert "f.yaml" in str(raised.value)
    assert message in str(raised.value)


def test_a_file_name_in_a_config_stays_as_typed(read):
    file = read(FILE + "    config: {x_train_filename: 010, path_dir: 2030}\n")
    assert members(file)["b"].endpoint.config == {"x_train_filename": "010", "path_dir": "2030"}


def test_many_sets_share_the_limits(read):
    value = f"[&a {'x' * 50_000}, {'*a,' * 200}]"
    with pytest.raises(flox.FloxError, match=r"^--set config\.b.{,300}16,000,000 characters"):
        read(FILE, f"config.a={value}", f"config.b={value}")


def test_a_name_is_the_same_however_its_accents_are_composed(read):
    assert list(members(read(FILE.replace("name: b", "name: Ze\u0301")))) == ["a", "Z\u00e9"]


def test_a_legacy_encoding_is_not_guessed(read):
    with pytest.raises(flox.FloxError, match="line 7: not UTF-8 text"):
        read(FILE.encode("cp1252"))


def test_a_config_typo_warns_once_with_its_place(read):
    with pytest.warns(flox.FloxWarning) as warned:
        read(FILE + "    count: 9\n    config: {epoch: 2}\n")
    (warning,) = warned
    assert "line 10: endpoints[1].config has the key 'epoch'" in str(warning.message)
    assert "Did you mean 'epochs'?" in str(warning.message)


def test_one_entry_stands_for_many_and_backends_are_shared(read, tmp_path):
    found = members(
        read(
            """
            trainer: delta
            backends: {pair: {type: local, workers: 2}}
            endpoints:
              - name: site
                count: 2
                backend: pair
                path_dir: data/site-{index:02}
                config: {shard: "{index}", "note": "{other}"}
              - {name: x, backend: pair}
              - {name: y, backend: {type: Local}}
              - {name: z}
            """
        )
    )
    assert list(found) == ["site-0", "site-1", "x", "y", "z"]
    assert found["site-1"].endpoint.path_dir == str(tmp_path / "data" / "site-01")
    assert found["site-1"].endpoint.config == {"shard": 1, "note": "{other}"}
    backends = [member.backend for member in found.values()]
    assert [backends.index(backend) for backend in backends] == [0, 0, 0, 3, 3]


def test_set_reaches_into_mappings_and_lists(read):
    overrides = [
        "rounds=7",
        "endpoints.b.config.epochs=3",
        "endpoints[0].name=z",
        "config.mu=[1e-2]",
    ]
    file = read(FILE, *overrides)
    assert file.run_options == {"rounds": 7}
    assert {n: m.endpoint.config for n, m in members(file).items()} == {"z": {}, "b": {"epochs": 3}}
    assert file.controller._federation.config == {"learning_rate": 0.05, "mu": [0.01]}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rounds", "--set rounds: expected key.path=value"),
        ("trainer.sise=2", "--set trainer.sise=2: unknown key 'sise'. Did you mean 'size'"),
        ("endpoints.c.name=d", "endpoints has no item 'c'"),
        ("config.sizes=[1,000]", "1,000 would be read as two numbers"),
        pytest.param("config" + ".a" * 2000 + "=1", "100 levels of nesting", id="deep"),
        ("rounds.x=1", "rounds is one value"),
    ],
)
def test_a_bad_set_is_named(read, override, message):
    with pytest.raises(flox.FloxError, match=message):
        read(FILE, override)


@pytest.mark.parametrize("name", ["my model.py", "json.py"])
def test_the_users_own_code_is_named_by_file(read, tmp_path, name):
    (tmp_path / name).write_text(
        "import flox\n"
        "class Mine(flox.trainers.DeltaTrainer):\n"
        "    def fit(self, weights, data, config):\n"
        "        return [weights['values'] + self.delta * config['gain']]\n"
        "def make(step):\n"
        "    return Mine(delta=step)\n"
        "def config(round):\n"
        "    return {'gain': round}\n"
        "def score(weights, round):\n"
        "    return {'loss': weights['values'][0]}\n"
        "def note(event):\n"
        "    (event.path / 'noted').touch()\n"
    )
    file = read(
        f"""
        trainer: {{type: "{name}:make", step: 2}}
        config: {name}:config
        evaluate_fn: {name}:score
        callbacks: ["{name}:note", {{type: early_stopping, patience: 2}}]
        endpoints: [{{name: a}}]
        """
    )
    run = file.controller.run(9, **file.run_options)
    assert [row["test_loss"] for row in run.rounds] == [2, 6, 12]
    assert (run.path / "noted").exists()
