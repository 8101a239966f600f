from hypothesis import settings

# The same examples on every run, and no time limit: a first call may compile a kernel.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
