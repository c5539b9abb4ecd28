"""`flox login`: a new Globus login, which meets what endpoints have demanded."""

from __future__ import annotations

import click


@click.command()
def login() -> None:
    """Log in to Globus anew, and print your identity, which a site needs to admit you.

    The login meets what endpoints have demanded of earlier runs. A run that is going on in
    another terminal takes it up.
    """
    from flox.backends.globus.service.login import log_in_anew

    username, identity_id = log_in_anew()
    click.echo(f"Logged in as {username}, with the identity id {identity_id}")
