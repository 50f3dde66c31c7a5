"""The one builder: from what an author wants copied and summed to a plan, with the waits that the data needs."""
