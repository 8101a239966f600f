"""`tiltyard bench`: timing whole runs, each in a process of its own."""
