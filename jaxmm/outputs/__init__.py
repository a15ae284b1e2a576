"""Tokens become results: progress, text, stopping and grammars."""
