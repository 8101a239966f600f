"""The roles (collector, learner, coordinator) and the loop that joins them."""
