"""Statistics on tables, one in each file, with both its halves."""
