"""A folder that the locked-down template puts on its workers' PYTHONPATH. Its name is fixed."""
