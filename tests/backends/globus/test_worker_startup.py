"""Globus's own code for running a task, in a Python that has run the workers' startup file."""

import json
import os
import subprocess
import sys

import pytest

from flox.backends.globus import worker_startup

WORKER = """
import json, os, sys, uuid
from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Task
from globus_compute_endpoint.engines.helper import execute_task
from globus_compute_sdk.serialize import ComputeSerializer, JSONData, PureSourceTextInspect

def run(arguments, **options):
    function = PureSourceTextInspect.identifier + "f:def f(message): return message"
    buffers = ComputeSerializer.pack_buffers([function, arguments, JSONData().serialize({})])
    task = Task(task_id=uuid.uuid4(), task_buffer=buffers)
    packed = execute_task(messagepack.pack(task), task.task_id, run_dir=os.getcwd(), **options)
    return messagepack.unpack(packed).data

answers = {
    "two arguments": run(JSONData().serialize([1, 2])),
    "broken JSON": run(JSONData.identifier + "["),
    "source": run(PureSourceTextInspect.identifier + "f:f = [1]"),
    "too large": run(JSONData().serialize(["x" * 200]), result_size_limit=128),
    "serializer": run(JSONData().serialize([[7]]), result_serializers=["chosen_by_the_task.X"]),
}
print(json.dumps(answers | {"imported": "chosen_by_the_task" in sys.modules}))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    (folder / "chosen_by_the_task.py").touch()
    variables = os.environ | {"PYTHONPATH": worker_startup.__path__[0]}
    command = [sys.executable, "-c", WORKER]
    return json.loads(subprocess.check_output(command, env=variables, cwd=folder))


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("two arguments", "TypeError"),
        ("broken JSON", "Error"),
        ("source", "arguments only as JSON"),
        ("too large", "MaxResultSizeExceeded"),
    ],
)
def test_a_malformed_task_is_told_no_path(answers, task, cause):
    assert cause in answers[task] and os.sep not in answers[task]


def test_a_task_cannot_have_a_module_imported_as_its_serializer(answers):
    assert (answers["serializer"], answers["imported"]) == ("11\n[7]", False)
