"""Puts together what exporters take apart, one family of patterns a file."""
