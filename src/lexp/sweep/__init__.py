"""Start and watch cells' processes, classify their exits, and summarise them."""
