"""Compares two models: folders, hub ids or adapters."""
