"""Users' text files and tables."""
