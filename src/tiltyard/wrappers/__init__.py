"""Games for other libraries: a low-level environment, with Gymnasium and PettingZoo over it."""
