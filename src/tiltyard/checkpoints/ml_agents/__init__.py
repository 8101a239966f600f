"""What `mlagents-learn` leaves in a run folder."""
