"""Models past the service's caps: in pieces, or through a store."""

import base64
import json
import os
import shutil

import numpy as np
import pytest

import flox
from flox.backends.globus import limits
from tests.backends.contract_trainers import Shift
from tests.backends.globus.federating import (
    TEN_KILOBYTES,
    error_of,
    eventually,
    statuses,
    watch_messages,
)
from tests.rigs.globus import Engine, on_json
from tests.rigs.other_python import CHECKOUT
from tests.rigs.s3 import S3

FIFTY_MEGABYTES = 12_500_000
NO_RETRIES = flox.Synchronous(retries=0)


def shifted(size, by):
    return Shift(size).initial_weights(0)["w"] + by


def spoiling(how, *, times):
    """An edit that damages the data of the first messages or answers that have any."""
    left = [times]

    def edit(message):
        if "data" in message and left[0]:
            left[0] -= 1
            data = base64.b64decode(message["data"])
            flipped = base64.b64encode(data[:-1] + bytes([data[-1] ^ 1])).decode()
            message["data"] = {"corrupt": flipped, "short": message["data"][:-7]}[how]
        return message

    return edit


def test_fifty_megabytes_train_with_no_store(globus, endpoint, monkeypatch):
    monkeypatch.setattr(
        "flox.backends.globus.service.sender._BATCHING_DELAY", 1.0
    )  # Even on a loaded machine.
    seen = watch_messages(endpoint)
    run = globus.controller({"a": endpoint}, Shift(FIFTY_MEGABYTES)).run(1)

    assert np.array_equal(run.weights["w"], shifted(FIFTY_MEGABYTES, 1))
    assert (seen["put"], seen["run"], seen["get"]) == (7, 1, 7)
    # The task shares the last piece's submit, and all fetches share one. The last one cleans up.
    assert globus.submitted() == [1] * 6 + [2, 7, 1]
    assert min(run.tasks[0]["bytes_sent"], run.tasks[0]["bytes_received"]) > 50_000_000
    eventually(lambda: not globus.cached())


def test_fifty_megabytes_train_through_s3_from_a_federation_file(globus, service):
    federation = f"""
rounds: 1
output_dir: run
trainer: {{type: "tests.backends.contract_trainers:Shift", size: {FIFTY_MEGABYTES}}}
endpoints:
  - {{name: a, backend: {{type: globus, endpoint_id: %s, store: "{S3.url}/weights"}}}}
  - {{name: b, backend: {{type: globus, endpoint_id: %s, store: "{S3.url}/weights"}}}}
"""
    script = "from flox.cli.main import main; main()"
    with S3() as s3, Engine(environment={**s3.environment, "PYTHONPATH": CHECKOUT}) as engine:
        ids = tuple(service.add_endpoint(engine).id for _ in range(2))
        (globus.folder / "federation.yaml").write_text(federation % ids)
        small_parts = {"FSSPEC_S3": json.dumps({"default_block_size": 2**24})}
        globus.run_script(
            script, "run", "federation.yaml", environment=s3.environment | small_parts
        )
        models = [key for key in s3.uploads() if "-update-" not in key]
        assert len(models) == 1
        assert s3.keys() == []

    run = flox.Run.open(globus.folder / "run")
    assert run.rounds[0]["participants"] == 2
    assert np.array_equal(run.weights["w"], shifted(FIFTY_MEGABYTES, 1))
    assert max(max(r.request_bytes, r.reply_bytes) for r in service.requests) < 100_000


@pytest.mark.usefixtures("small_pieces")
class TestPieces:
    def test_a_model_goes_once_to_an_endpoint_that_many_share(self, globus, endpoint):
        seen = watch_messages(endpoint)
        run = globus.controller(dict.fromkeys("abcd", endpoint), Shift(TEN_KILOBYTES)).run(2)
        assert np.array_equal(run.weights["w"], shifted(TEN_KILOBYTES, 2))
        assert (seen["put"], seen["run"]) == (2 * 3, 2 * 4)

    def test_the_cache_holds_one_round_and_ends_empty(self, globus, endpoint):
        stale = globus.folder / "state/cache/pieces/v1/of-a-dead-run"
        stale.mkdir(parents=True)
        os.utime(stale, (0, 0))
        held = []
        controller = globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES))
        controller.run(4, callbacks=[lambda event: held.append(len(globus.cached()))])
        assert held == [2] * 4  # The model and the update.
        eventually(lambda: not globus.cached())

    @pytest.mark.parametrize("how", ["short", "corrupt"])
    def test_a_damaged_piece_is_sent_again(self, impatient, globus, endpoint, how):
        seen = watch_messages(endpoint, spoiling(how, times=1))
        run = globus.controller(dict.fromkeys("ab", endpoint), Shift(TEN_KILOBYTES)).run(1)
        assert [task["status"] for task in run.tasks] == ["ok", "ok"]
        assert np.array_equal(run.weights["w"], shifted(TEN_KILOBYTES, 1))
        assert 3 < seen["put"] <= 2 * 3

    def test_a_piece_that_vanishes_is_sent_again(self, impatient, globus, endpoint):
        endpoint.tasks_to_lose = 1
        run = globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES)).run(1)
        assert statuses(run, "a") == ["ok"]

    @pytest.mark.parametrize("how", ["short", "corrupt"])
    def test_a_damaged_piece_is_fetched_again(self, globus, endpoint, how):
        seen = watch_messages(endpoint)
        endpoint.rewrite_result = on_json(spoiling(how, times=2))
        run = globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES)).run(1)
        assert np.array_equal(run.weights["w"], shifted(TEN_KILOBYTES, 1))
        assert (seen["run"], seen["get"]) == (1, 3 + 2)

    @pytest.mark.parametrize("size", [4, TEN_KILOBYTES])
    @pytest.mark.parametrize("hook", ["rewrite_arguments", "rewrite_result"])
    def test_a_line_that_spoils_everything_is_given_up(
        self, impatient, globus, endpoint, hook, size
    ):
        spoil = spoiling("corrupt", times=1000)
        edit = spoil if hook == "rewrite_result" else lambda args: [spoil(args[0])]
        setattr(endpoint, hook, on_json(edit))
        with pytest.raises(flox.FloxError, match="short or corrupt 3 times"):
            globus.controller({"a": endpoint}, Shift(size), schedule=NO_RETRIES).run(1)

    @pytest.mark.parametrize(("op", "what"), [("put", "model arrived"), ("get", "update were")])
    def test_workers_that_share_no_folder_are_named(self, impatient, globus, endpoint, op, what):
        def on_another_node(message):
            if message["op"] == op:
                message["state_dir"] = str(globus.folder / "another-node")

        watch_messages(endpoint, on_another_node)
        with pytest.raises(flox.FloxError, match=f"{what}.*workers must share that folder"):
            globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES), schedule=NO_RETRIES).run(1)

    def test_a_cache_that_cannot_be_written_is_named(self, impatient, globus, endpoint):
        (globus.folder / "state/cache").mkdir(parents=True)
        (globus.folder / "state/cache/pieces").touch()
        with pytest.raises(flox.FloxError, match=r"cannot keep a piece .* Not a directory"):
            globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES), schedule=NO_RETRIES).run(1)

    @pytest.mark.parametrize(
        ("lie", "reason"),
        [
            ({"size": 10**12}, "the update has 1,000,000,000,000 bytes"),
            ({"size": "large"}, "came without weights"),
            ({"pieces": ["0" * 64] * 10_000}, "list of pieces is malformed"),
            ({"pieces": ["../x"] * 3}, "list of pieces is malformed"),
        ],
    )
    def test_an_absurd_update_is_not_fetched(self, globus, endpoint, lie, reason):
        seen = watch_messages(endpoint)
        endpoint.rewrite_result = on_json(lambda answer: answer | lie)
        with pytest.raises(flox.FloxError, match=rf"\(rejected\).*{reason}"):
            globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES)).run(1)
        assert not seen["get"]


def test_a_model_that_leaves_no_room_for_the_code_goes_in_pieces(globus, endpoint):
    seen = watch_messages(endpoint)
    size, configs = limits.PIECE_BYTES_OUT // 4 - 100, {"a": {"notes": "x" * 500_000}}
    run = globus.controller({"a": endpoint}, Shift(size), configs=configs).run(1)
    assert statuses(run, "a") == ["ok"]
    assert (seen["put"], seen["get"]) == (1, 0)


def test_a_config_that_no_task_can_hold_is_refused_unsent(globus, endpoint):
    controller = globus.controller({"a": endpoint}, configs={"a": {"notes": "x" * 10_000_000}})
    with pytest.raises(flox.FloxError, match="Have the endpoint load large values from a file"):
        controller.run(1)
    assert globus.submitted() == []


class TestSharedDisk:
    def test_the_store_is_cleaned_as_rounds_pass(self, globus, service, engine, tmp_path):
        store, held = tmp_path / "store", []
        places = {name: globus.backend(service.add_endpoint(engine), store=store) for name in "ab"}
        run = globus.controller(places).run(3, callbacks=[lambda _: held.extend(store.iterdir())])
        assert run.weights["w"].tolist() == [3, 4, 5, 6]
        assert store.is_dir() and held == []

    def test_a_store_that_the_endpoint_cannot_see_is_named(self, globus, service, engine, tmp_path):
        blind = service.add_endpoint(engine)
        watch_messages(blind, lambda message: shutil.rmtree(tmp_path / "store", ignore_errors=True))
        places = {
            "good": service.add_endpoint(engine),
            "blind": globus.backend(blind, store=tmp_path / "store"),
        }
        controller = globus.controller(places, schedule=NO_RETRIES)
        assert "cannot read from the store" in controller.check().rows[1]["problem"]
        with pytest.warns(flox.FloxWarning):
            run = controller.run(1)
        assert statuses(run, "good") == ["ok"]
        assert f"cannot read from the store {tmp_path}/store" in error_of(run, "blind")


def test_a_service_that_is_down_does_not_hold_up_the_end(globus, service, endpoint, small_pieces):
    controller = globus.controller({"a": endpoint}, Shift(TEN_KILOBYTES))
    controller.run(1, callbacks=[lambda _: service.fail("submit", 503, times=1000)])
    assert 1 <= len([request for request in service.requests if request.status == 503]) <= 2
