"""Reading the logs back, for `gpuleash report`."""
