"""`flox.Study`: statistics and models on the endpoints' tables."""
