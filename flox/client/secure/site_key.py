"""The file with a site's lasting signing key, whose fingerprint its peers list."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path

from flox.core.errors import MaskingError
from flox.core.files.atomic import draft_of, sync_path
from flox.secure.keys import SEED_BYTES, SigningKey, new_seed

FORMAT = 1


def read_key(path: Path) -> SigningKey | None:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT or len(content["seed"]) != 2 * SEED_BYTES:
            raise ValueError
        return SigningKey(content["seed"])
    except FileNotFoundError:
        return None
    except OSError as error:
        raise MaskingError(f"the site's key cannot be read: {error.strerror}") from None
    except (KeyError, TypeError, ValueError):
        raise MaskingError("the site's key is damaged, or needs a newer release of flox") from None


def make_key(path: Path, *, owned_like: Path | None = None) -> None:
    """Make a key that only its owner can read. One that is there already is never replaced."""
    draft = draft_of(path)
    try:
        with open(draft, "x", opener=partial(os.open, mode=0o400)) as file:
            json.dump({"format": FORMAT, "seed": new_seed()}, file)
        if owned_like:
            os.chown(draft, (found := owned_like.stat()).st_uid, found.st_gid)
        sync_path(draft)
        os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    sync_path(path.parent)
