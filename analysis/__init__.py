"""Measuring stains."""
