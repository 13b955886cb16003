"""Deciding what the backward pass keeps and what it computes again."""
