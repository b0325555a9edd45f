"""Get, use and release Google Cloud TPUs from notebooks and scripts."""
