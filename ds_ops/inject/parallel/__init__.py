"""A model or a sequence split over several ranks."""
