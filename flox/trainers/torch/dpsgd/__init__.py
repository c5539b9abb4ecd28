"""DP-SGD: training in which each row is private. The model only ever sees one row at a time."""
