"""Rules read a History, and the evaluator records what they find."""
