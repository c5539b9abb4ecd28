"""`flox site`: the tools of a site's data officer, which need no controller."""
