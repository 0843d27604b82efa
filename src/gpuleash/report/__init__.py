"""The log, job output, metrics and accounting. It is told what happened, and cannot block or steer the loop."""
