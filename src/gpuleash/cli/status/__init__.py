"""`gpuleash status`."""
