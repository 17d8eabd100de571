"""Past runs as a list: filters, search and the table."""
