"""Runs collectors, a store and the evaluator together."""
