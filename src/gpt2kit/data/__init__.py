"""Users' text files, tables and token ids."""
