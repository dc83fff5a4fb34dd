"""Trains a GLIDE drafter against a frozen target. Every command imports this package, so it imports nothing."""
