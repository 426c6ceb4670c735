"""A TorchDataset's pass that was saved in version 1."""


def version_1_share(ranks: tuple[int, int], workers: tuple[int, int]) -> tuple[int, int]:
    """That version had one auto_shard divide the data among the workers of all ranks."""
    (num_ranks, rank), (num_workers, worker) = ranks, workers
    return num_ranks * num_workers, worker * num_ranks + rank
