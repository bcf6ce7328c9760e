"""A job, and the back ends that can run it."""
