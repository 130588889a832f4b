"""A module for each kind of file that gpt2kit reads or writes."""
