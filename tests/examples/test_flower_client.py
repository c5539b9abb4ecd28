import shutil
from pathlib import Path

import flox
from tests.rigs.processes import flox_command
from tests.rigs.requirements import require_flower

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower_client"


def test_the_client_learns_from_a_federation_file(tmp_path):
    require_flower()
    shutil.copytree(EXAMPLE, tmp_path / "app")
    options = ["--rounds", 3, "--output-dir", "run"]
    done = flox_command("run", "app/federation.yaml", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    first, _, last = flox.Run.open(tmp_path / "run").rounds
    assert last["eval_participants"] == 3
    assert last["eval_accuracy"] > 0.9
    assert last["train_loss"] < first["train_loss"]
