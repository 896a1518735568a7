"""Scrapes `/metrics`."""
