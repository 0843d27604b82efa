"""From the adapters to a Snapshot. Each fact is yes, no or unknown. No policy."""
