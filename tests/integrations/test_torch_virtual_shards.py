import itertools

import pytest

from aiodata import Dataset

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),  # more workers than cores
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),  # torchdata 0.11 calls it
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.mark.parametrize("workers", [0, 2])
def test_with_virtual_shards_other_ranks_go_on_with_the_same_steps(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from aiodata.integrations.torch import TorchDataset

    def run(ranks, states=None, steps=None):
        ds = Dataset.range(120).global_shuffle(0).auto_shard(virtual_shards=12)
        found, loaders, new_states = [], [], []
        for rank in range(ranks):
            dataset = TorchDataset(ds.batch(12 // ranks), num_ranks=ranks, rank=rank)
            if states:
                dataset.load_state_dict(states)
            loaders.append(StatefulDataLoader(dataset, batch_size=None, num_workers=workers))
            batches = iter(loaders[-1])
            found.append([batch.tolist() for batch in itertools.islice(batches, steps)])
            new_states.append(loaders[-1].state_dict())
        together = [sorted(itertools.chain(*step)) for step in zip(*found, strict=True)]
        return together, new_states, loaders

    whole, _, _ = run(1)
    before, states, _ = run(2, steps=4)
    after, _, loaders = run(3, states)
    assert before + after == whole
    assert sum(len(batch) for batch in loaders[0]) == 40  # the next pass is a whole one
