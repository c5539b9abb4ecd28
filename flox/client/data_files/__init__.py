"""The fingerprint of the files from which a task loaded its data."""

from flox.client.data_files.watch import (
    DATA_FINGERPRINT,
    data_is_loaded,
    loads_with_own_code,
    watching_data,
)

__all__ = ["DATA_FINGERPRINT", "data_is_loaded", "loads_with_own_code", "watching_data"]
