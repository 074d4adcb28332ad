"""Reading and writing files, and the versions of our stored formats."""
