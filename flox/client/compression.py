"""The endpoint's last step before an update leaves: encoding it as a change."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from flox.client.operations.base import Output
from flox.client.state.endpoint_state import EndpointState
from flox.compression.compressor import Compressor
from flox.core.messages import Request
from flox.core.weights import Weights, split_extras, with_extras


def compressing(
    request: Request, state: EndpointState, start_of: Callable[[], Weights]
) -> Callable[[Output], Output]:
    """The step for one task. It is made before the work, which may change the model in place.

    It gets what the site's policy has released, so the residual holds nothing without noise.
    """
    if (terms := request.compression) is None or terms["seed"] is None:
        return partial(_exact, state)
    start = start_of()
    compressor = Compressor.from_json(terms, start)
    if compressor.codec.keeps_residual or compressor.rounds_extras:
        _ = state.parts  # If it is lost, the task fails before it has cost any time or privacy.

    def compressed(output: Output) -> Output:
        if output.arrays is None:
            return output
        arrays, residual = compressor.encode_update(
            start, output.arrays, terms["seed"], state.take_residual()
        )
        if residual:
            state.parts["residual"] = residual
        return Output(output.result, arrays)

    return compressed


def _exact(state: EndpointState, output: Output) -> Output:
    """An update without compression. It ends any residual from rounds that had compression.

    That of the model is given up, since training asks again for what has not arrived. That of
    gradients is sent, or the controller's sum of them would lack it for good.
    """
    if output.arrays is None or not (residual := state.take_residual()):
        return output
    weights, extras = split_extras(output.arrays)
    for name, owed in split_extras(residual)[1].items():
        if name in extras and extras[name].shape == owed.shape:
            extras[name] = np.asarray(extras[name] + owed, extras[name].dtype)
    return Output(output.result, with_extras(weights, extras))
