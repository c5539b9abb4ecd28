from benchmarks import killed_runs
from tests.rigs.processes import run_script


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path):
    expected = killed_runs.outcome(killed_runs.train(tmp_path / "undisturbed", every=1).path)
    _, rounds, tasks = expected
    assert (len(rounds), len(tasks)) == (24, 24 * 3)
    kills = 0
    for seed in (0, 1):
        kills += killed_runs.train_under_fire(tmp_path / str(seed), seed)
        assert killed_runs.outcome(tmp_path / str(seed)) == expected
    assert kills >= 2


def test_a_thousand_rounds_leave_nothing_behind(tmp_path):
    source = """
        import gc, warnings, psutil, flox
        from pathlib import Path
        from flox.workers import scratch

        class Flaky(flox.trainers.DeltaTrainer):
            def fit(self, weights, data, config):
                if config["endpoint"] == "c" and config["round"] % 2:
                    raise ValueError(config["round"])
                return super().fit(weights, data, config)

        def measure(event):
            if event.row["round"] in (100, 1000):
                gc.collect()
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                memory = max(process.memory_info().rss for process in family)
                files = sum(process.num_fds() for process in family)
                temporary = len(list(scratch.SHARED_MEMORY.glob("*/*")))
                print(memory, len(gc.get_objects()), files, temporary)

        scratch.SHARED_MEMORY = Path("shm")
        scratch.SHARED_MEMORY.mkdir()
        warnings.showwarning = lambda *_: None
        backend = flox.LocalBackend(1)
        endpoints = [flox.Endpoint(name, backend=backend) for name in "abc"]
        controller = flox.Controller(endpoints, Flaky(size=100_000))
        controller.run(1000, callbacks=[measure], progress=False)
        """
    early, late = (
        list(map(int, line.split())) for line in run_script(tmp_path, source).splitlines()
    )
    assert late[0] - early[0] < 4_000_000  # Ten models.
    assert late[1] - early[1] < 200
    assert late[2] == early[2]
    assert late[3] <= 3  # A file for each endpoint's update is kept, to be used again.


def test_memory_does_not_grow_with_the_endpoints_when_the_first_is_slowest(tmp_path):
    source = """
        import pathlib, time, tracemalloc, flox
        from flox.core.seeds import derive_seed, shuffled

        names = [f"e{index}" for index in range(400)]
        first = shuffled(names, derive_seed(0, 1, 1))[0]

        class LastToFinish(flox.trainers.DeltaTrainer):
            def fit(self, weights, data, config):
                done = pathlib.Path("done")
                while config["endpoint"] == first and len(list(done.iterdir())) < 399:
                    time.sleep(0.05)
                (done / config["endpoint"]).touch()
                return super().fit(weights, data, config)

        pathlib.Path("done").mkdir()
        backend = flox.LocalBackend(2)
        endpoints = [flox.Endpoint(name, backend=backend) for name in names]
        controller = flox.Controller(endpoints, LastToFinish(size=50_000))
        tracemalloc.start()
        run = controller.run(1, progress=False)
        print(run.tasks[0]["endpoint"] == first, tracemalloc.get_traced_memory()[1])
        """
    waited_for_the_first, peak = run_script(tmp_path, source).split()
    assert waited_for_the_first == "True"
    assert int(peak) < 400 * 200_000 / 2.5
