"""One adapter per outside thing. No policy."""
