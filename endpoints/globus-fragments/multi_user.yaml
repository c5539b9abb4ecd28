
# Globus lets anyone send tasks to an endpoint that runs as root. This file says whose tasks run,
# and as which local user. Started by another user, the endpoint ignores it and admits nobody else.
identity_mapping_config_path: "@ENDPOINT_DIR@/identity_mapping.json"
