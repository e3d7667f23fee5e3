"""The import paths that pickles of format 1 name. The package puts this folder on its search path."""
