"""The modules that shipped code needs: found at the controller, and imported at an endpoint."""
