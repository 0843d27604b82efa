"""Events, the log, metrics and words for people."""
