"""Trainers that look at the job they run in, or bring it down."""

import os
import signal
import subprocess
import time
from pathlib import Path

import flox
from tests.backends.contract_trainers import Shift


def is_first_to_create(path):
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class CancelledOnce(flox.Client):
    """Cancels its job in the second round, unless the file `config["cancelled"]` exists."""

    def on_model_fit(self, model_trainer, config, training_data):
        if config["round"] == 2 and is_first_to_create(config["cancelled"]):
            subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], check=True)
            time.sleep(120)
        return super().on_model_fit(model_trainer, config, training_data)


class Reporter(Shift):
    """Reports its worker's surroundings. Knows more acts."""

    def fit(self, weights, data, config):
        self.config = config
        update = super().fit(weights, data, config)
        metrics = {
            "gpu": f"[{os.environ.get('CUDA_VISIBLE_DEVICES')}]",
            "workers": int(os.environ["PARSL_WORKER_COUNT"]),
        }
        return flox.Update(update.weights, 1, metrics)

    def kill_parsl_worker(self, weights):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(120)

    def kill_parsl_worker_after_its_start_file(self, weights):
        while not list(Path(self.config["shared"]).glob("*/signals/start-*")):
            time.sleep(0.01)
        self.kill_parsl_worker(weights)

    def meet(self, weights):
        """Wait for a second task, which must then be in another worker."""
        folder = Path(self.config["meeting"])
        (folder / self.config["endpoint"]).touch()
        while len(list(folder.iterdir())) < 2 and not flox.current_task().aborted:
            time.sleep(0.02)

    def freeze_pool(self, weights):
        """Once, silence the node without ending its job."""
        import psutil

        if is_first_to_create(self.config["frozen"]):
            pool = psutil.Process().parent().parent()
            Path(self.config["frozen"]).write_text(str(pool.pid))
            pool.suspend()
