"""The digest of what a masked sum is about."""

from __future__ import annotations

from flox.core.encoding import checksum, encode
from flox.core.messages import Request
from flox.core.weights import Weights, with_extras
from flox.secure.keys import digest


def subject_of(request: Request, model: Weights, extras: Weights) -> str:
    """Masks cancel only among sites that agree on this.

    A controller that sent each site a model of its own could otherwise choose them such that only
    one site's update is not zero (Pasquini et al., arXiv 2111.07380).
    """
    terms = {key: value for key, value in (request.masking or {}).items() if key != "shares"}
    asked = request.run_id, request.config.get("round"), request.kind, request.arguments, terms
    return digest("subject", *asked, checksum(encode(with_extras(model, extras))))
