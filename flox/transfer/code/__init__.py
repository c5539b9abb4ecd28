"""Sending the user's client and trainer to an endpoint: `program` packs, `package` unpacks.

What is sent refers to `package`, `decoding` and `reductions` by name, so these keep their paths.
"""
