"""Counting each leak once, with the GPU memory that it held and that came back."""
