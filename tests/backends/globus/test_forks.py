"""A run and its forks at endpoints whose state and pieces the controller cannot reach."""

from tests.runs.forking import SITES, Heavy, assert_same_bits, check_that_both_go_on


def test_a_run_and_its_forks_go_on_in_any_order(globus, endpoint):
    def build(folder, **options):
        sites = dict.fromkeys(SITES, endpoint)
        return globus.controller(sites, Heavy(), configs=SITES, folder=folder, **options)

    check_that_both_go_on(build)
    assert not (globus.folder / "original" / "state").exists()


def test_a_run_and_its_fork_use_one_store_at_once(globus, endpoint):
    store = globus.folder / "store"

    def build(folder):
        sites = dict.fromkeys(SITES, globus.backend(endpoint, store=store))
        return globus.controller(sites, Heavy(), configs=SITES, folder=folder)

    unbroken = build("unbroken").run(4)
    build("run").run(1).fork(globus.folder / "fork")
    original, fork = build("run").start(4, progress=False), build("fork").run(2)
    assert_same_bits(fork, unbroken)
    assert_same_bits(original := original.wait(), unbroken)
    assert not {t["backend_task_id"] for t in fork.tasks[2:]} & {
        t["backend_task_id"] for t in original.tasks
    }
