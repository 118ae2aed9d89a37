"""Compare results: statistics, the table, the page and exports."""
