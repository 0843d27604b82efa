"""From the adapters to a snapshot. It changes nothing."""
