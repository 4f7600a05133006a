"""One HTML page about one or more runs. Reads only their folders, and imports no torch."""
