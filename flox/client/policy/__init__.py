"""What a site allows its endpoint to do. Without a policy, only `globus` is loaded."""
