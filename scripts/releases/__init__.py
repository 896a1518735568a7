"""Reads SGLang's published releases, without running them, into one data file."""
