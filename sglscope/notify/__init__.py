"""Tells people of incidents, once each, and keeps the silences that hold messages back."""
