"""Sending the functions and classes of a script or notebook as source, to another Python."""
