"""A short study that any backend must be able to carry."""

import numpy as np
import pandas as pd
import pytest

import flox


def check_a_study(backend, folder):
    """Two sites in `folder` give the pooled figures, and train a model that has learned."""
    rng = np.random.default_rng(0)
    pooled = pd.DataFrame({"age": rng.normal(60, 9, 300), "sex": rng.choice(["f", "m"], 300)})
    pooled["ill"] = np.where(pooled.age > 60, "yes", "no")
    for name, frame in {"a": pooled[:200], "b": pooled[200:]}.items():
        (folder / name).mkdir(parents=True)
        frame.to_csv(folder / name / "table.csv", index=False)
    endpoints = [flox.Endpoint(name, backend=backend, path_dir=folder / name) for name in "ab"]
    with flox.Study(endpoints, config={"table": "table.csv"}) as study:
        counts = study.where("age", ">", 55).crosstab("sex", "ill")
        with pytest.raises(flox.FloxError, match=r"endpoints 'a', 'b' .* no column 'aeg'"):
            study.value_counts("aeg")
        client = study.client("ill", ["age", "sex"])
        trainer, config = flox.trainers.MLPTrainer([3, 2]), {"evaluate": True, "epochs": 20}
        options = {"client": client, "config": config, "output_dir": folder / "run"}
        run = flox.Controller(endpoints, trainer, **options).run(1, progress=False)

    older = pooled[pooled.age > 55]
    pd.testing.assert_frame_equal(counts, pd.crosstab(older.sex, older.ill))
    scaled = (pooled.age - pooled.age.mean()) / pooled.age.std(ddof=0)
    np.testing.assert_allclose(client.transform(pooled)[:, 0], scaled, atol=1e-6)
    assert sum(task["samples_count"] for task in run.tasks) == 300
    assert run.rounds[-1]["eval_accuracy"] > 0.85
