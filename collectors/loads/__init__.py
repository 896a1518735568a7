"""Polls `/v1/loads`."""
