# The variables of the workers.

# The first folder is the bin folder of the Python environment that holds flox and
# globus-compute-endpoint. `flox endpoint init` fills it in; in a copy made by hand, do so yourself.
PATH: "@PYTHON_BIN@:/usr/local/bin:/usr/bin:/bin"

# `flox endpoint init` fills this in too. While the policy is missing or invalid, all is refused.
# user_config_template.yaml.j2 names the same path, and starts no worker unless they agree.
FLOX_SITE_POLICY: "@SITE_DIR@/site_policy.yaml"

# Where flox keeps model pieces and its state between rounds; the default is ~/.flox.
# FLOX_STATE_DIR: /data/flox
