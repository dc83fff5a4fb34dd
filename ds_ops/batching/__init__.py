"""Continuous batching: requests, the scheduler, and the loop that runs them."""
