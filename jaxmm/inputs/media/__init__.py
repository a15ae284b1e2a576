"""Fetching and decoding media, within limits."""
