"""What a file holds, as plain data for `tiltyard inspect`."""
