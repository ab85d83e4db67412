"""From a Python function to a tape of ops, and the conditions under which the tape holds."""
