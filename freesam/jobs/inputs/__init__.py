"""Which images a job has, and which prompts each one gets."""
