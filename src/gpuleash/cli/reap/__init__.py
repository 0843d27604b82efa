"""`gpuleash reap`."""
