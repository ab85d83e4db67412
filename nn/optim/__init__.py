"""The optim package."""
