"""Reading, checking and splitting data."""

from typing import TYPE_CHECKING

from flox.core.lazy import lazy_exports

if TYPE_CHECKING:
    from flox.datasets.splitting import split as split
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__, {"flox.datasets.splitting": ["split"]})
