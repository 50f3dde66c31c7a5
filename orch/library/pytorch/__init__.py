"""The torch.distributed back end, over the Communicator. Only `orch.torch` and `from_process_group` import it."""
