"""A table client whose encoding comes from the sites of a study."""

from __future__ import annotations

from flox.study.sites import Sites
from flox.study.training.client import TableClient
from flox.study.training.fitting import EncodingOptions, fit_encoding
from flox.study.training.sources import table_configs


def client_for(sites: Sites, options: EncodingOptions) -> TableClient:
    with sites.asking("client") as ask:
        schemas = ask.schemas() if options.features is None else {}
        absent = {n: [s for s in ask.sites if s not in at] for n, at in schemas.items()}
        encoding = fit_encoding(ask, options, absent)
    shared = sites.config | {"where": sites.shared_filters}
    own = {name: sites.config_for(member) for name, member in sites.roster.members.items()}
    return TableClient(encoding, table_configs(shared, own))
