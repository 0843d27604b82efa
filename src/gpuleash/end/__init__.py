"""The loop that sends signals, the proof of release, and drains."""
