"""The functional package."""
