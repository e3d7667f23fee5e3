"""Operators that passes introduce. No file contains them."""
