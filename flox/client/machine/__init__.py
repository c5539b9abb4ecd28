"""What an endpoint knows of its machine and of its batch job."""
