"""The run on N devices, which writes what it did to the tape."""
