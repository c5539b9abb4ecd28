"""Tasks on Globus Compute endpoints.

A `TaskRunner` (in `tasks/`) runs one task, in a thread of its own. Each step of it is a `Call` of
the one registered function, which the process's `Connection` (in `service/`) sends and polls within
the service's limits. Only `login`, `demands` and `api` import the SDK, once a backend starts.
"""
