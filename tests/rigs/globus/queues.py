"""The service's side of the message queues through which it drives a real endpoint."""

import json
import threading
import time
import uuid

import pika
from globus_compute_common import messagepack
from globus_compute_common.messagepack.message_types import Result, ResultErrorDetails
from globus_compute_common.tasks import TaskState

from tests.rigs.globus.processes import PATIENCE
from tests.rigs.globus.server import ApiError

EXCHANGE = "amq.direct"


class Queues:
    """As in the service, each identity and `user_endpoint_config` gets its own user endpoint."""

    def __init__(self, url):
        self.heard_from_endpoint = threading.Event()
        self._url = url
        self._id = uuid.uuid4()
        self._open = {}  # task id: its user endpoint, and who waits for its result
        self._news = threading.Condition()
        self._reports = {}  # user endpoint: what it last said of itself
        self._closing = False
        self.registration = {
            "command_queue_info": self._declare(f"commands.{self._id}"),
            "heartbeat_queue_info": self._declare(f"replies.{self._id}"),
        }
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def close(self):
        self._closing = True
        self._listener.join()

    def start_user_endpoint(self, identity_set, options):
        """Return its id once it has checked in. As the service does, refuse if it cannot start."""
        key = json.dumps([identity_set, options], sort_keys=True)
        user_endpoint = str(uuid.uuid5(self._id, key))
        with self._news:
            if not self._reports.get(user_endpoint, {}).get("active"):
                self._reports.pop(user_endpoint, None)
            self._send_start_command(user_endpoint, identity_set, options)
            report = self._news.wait_for(lambda: self._reports.get(user_endpoint), PATIENCE)
        if reason := (report or {"error": "no check-in"}).get("error"):
            reason = f"Request payload failed validation: {reason}"
            raise ApiError(422, "SEMANTICALLY_INVALID", reason)
        return user_endpoint

    def run(self, task, on_result):
        self._open[task.id] = (task.user_endpoint, on_result)
        task.state = TaskState.WAITING_FOR_LAUNCH
        headers = {
            "task_uuid": task.id,
            "function_uuid": task.function_id,
            "result_serializers": task.result_serializers,
        }
        self._publish(task.user_endpoint, task.pack(), headers=headers)

    def _send_start_command(self, user_endpoint, identity_set, options):
        """The endpoint ignores this command while that user endpoint is running."""
        replies = self.registration["heartbeat_queue_info"]
        command = {
            "command": "cmd_start_endpoint",
            "globus_effective_identity": identity_set[0]["id"],
            "globus_identity_set": identity_set,
            "globus_username": identity_set[0]["username"],
            "kwargs": {
                "name": f"uep.{user_endpoint}",
                "user_opts": options,
                "amqp_creds": {
                    "endpoint_id": user_endpoint,
                    "task_queue_info": self._declare(user_endpoint),
                    "result_queue_info": replies,
                    "heartbeat_queue_info": replies,
                },
            },
        }
        self._publish(
            self.registration["command_queue_info"]["queue"],
            json.dumps(command),
            content_type="application/json",
            timestamp=int(time.time()),
        )

    def _listen(self):
        with self._connect() as connection:
            replies = self.registration["heartbeat_queue_info"]["queue"]
            messages = connection.channel().consume(replies, auto_ack=True, inactivity_timeout=0.1)
            for _, _, body in messages:
                if self._closing:
                    return
                if body:
                    self._deliver(messagepack.unpack(body))

    def _deliver(self, message):
        self.heard_from_endpoint.set()
        if isinstance(message, Result):
            self._finish(message)
            return
        with self._news:
            self._reports[str(message.endpoint_id)] = message.global_state
            self._news.notify_all()
        if reason := message.global_state.get("error"):  # a user endpoint could not start
            details = ResultErrorDetails(code="EndpointStartupFailure", user_message=reason)
            for task_id, (user_endpoint, _) in list(self._open.items()):
                if user_endpoint == str(message.endpoint_id):
                    self._finish(Result(task_id=task_id, data=reason, error_details=details))

    def _finish(self, result):
        if waiting := self._open.pop(str(result.task_id), None):
            _, on_result = waiting
            on_result(result)

    def _declare(self, queue):
        with self._connect() as connection:
            channel = connection.channel()
            channel.queue_declare(queue, durable=True)
            channel.queue_bind(queue, EXCHANGE)
        return {
            "connection_url": self._url,
            "exchange": EXCHANGE,
            "queue": queue,
            "queue_publish_kwargs": {"exchange": EXCHANGE, "routing_key": queue},
        }

    def _publish(self, queue, body, **properties):
        with self._connect() as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish(EXCHANGE, queue, body, pika.BasicProperties(**properties))

    def _connect(self):
        """A pika connection belongs to one thread, and we are called from many."""
        return pika.BlockingConnection(pika.URLParameters(self._url))
