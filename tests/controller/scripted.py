"""A backend that runs tasks in this thread, and ends them when a script says so."""

from flox.backends.base import Backend, Outcome, Route
from flox.client.entry import execute_bytes
from flox.core.messages import Reply
from flox.transfer.encoded import EncodedWeights


class Scripted(Backend):
    """`script` names the endpoints in the order in which their results are to come."""

    def __init__(self, script):
        super().__init__()
        self._script, self._done = list(script), {}
        self.aborted = []

    def _submit(self, task, report):
        text, update = execute_bytes(
            task.request.encode(), task.program, task.model.joined(), "-/-"
        )
        outcome = Outcome(Reply.decode(text), EncodedWeights(update) if update else None)
        self._done[task.request.config["endpoint"]] = report, outcome
        while self._script and self._script[0] in self._done:
            report, outcome = self._done.pop(self._script.pop(0))
            report(outcome)

    def abort(self, task):
        self.aborted.append(task.request.config["endpoint"])

    def route(self, model_bytes, round_trip):
        return Route("memory")

    def _start(self):
        pass

    def _stop(self):
        pass
