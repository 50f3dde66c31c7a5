"""From whatever names a plan to the plan: a file, Python, a built-in or a stored run."""
