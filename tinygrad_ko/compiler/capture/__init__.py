"""From a Python function to a Program, and the conditions under which that Program holds."""
