"""The service that `orch up` starts: a keeper, the dispatcher that it restarts, and a Ray Job for each attempt."""
