"""Rewrites of a graph into another."""
