import collections
import types

import numpy as np
import pytest
import torch

from unstall import UnstallError
from unstall.experiments.harness.batches import count_samples
from unstall.experiments.loader.describe import describe
from unstall.experiments.loader.messages import LoopBatch

IDS = torch.ones(2, 5, dtype=torch.long)
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])


def described(batch, function=None):
    describe(batch, record := LoopBatch(0, 0), function)
    return record


@pytest.mark.parametrize(
    ("batch", "lengths", "padding"),
    [
        ({"input_ids": IDS, "attention_mask": MASK}, [5, 2], 3),
        (collections.UserDict(input_ids=IDS.numpy(), attention_mask=MASK.bool().numpy()), [5, 2], 3),
        ((types.SimpleNamespace(input_ids=IDS, attention_mask=MASK.bfloat16()), torch.zeros(2)), [5, 2], 3),
        ({"input_ids": IDS}, [5, 5], None),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 1, 5, 5)}, [5, 5], None),
        ({"input_ids": IDS, "attention_mask": [[1, 1, 2, 2, 0], [1, 2, 2, 2, 3]]}, [2, 2, 1, 3, 1], 1),
        ({"input_ids": IDS, "position_ids": torch.tensor([[0, 1, 2, 0, 1], [0, 1, 0, 0, 0]])}, [3, 2, 2], 3),
        ({"input_ids": IDS, "attention_mask": MASK, "position_ids": [[0, 1, 0, 1, 2], [1, 1, 1, 0, 1]]}, [2, 3, 2], 3),
        ({"input_ids": IDS, "segment_ids": torch.tensor([[1, 1, 2, 2, 2], [1, 1, 1, 0, 0]])}, [2, 3, 3], 2),
        ({"input_ids": IDS.view(1, 10), "cu_seq_lens_q": torch.tensor([0, 4, 9])}, [4, 5], 1),
        ({"input_ids": IDS, "seq_lens": [[2, 3], [4, -1000]]}, [2, 3, 4], 1),
        ({"input_ids": [[1, 2, 3], [4]], "attention_mask": [[1, 1, 1], [1]]}, [3, 1], 0),
        ([{"input_ids": [7] * length} for length in range(1, 11)], list(range(1, 11)), 0),
        ({"input_ids": torch.nested.nested_tensor([IDS[0], IDS[0, :2]], layout=torch.jagged)}, [5, 2], 0),
        ({"chosen": {"input_ids": IDS, "attention_mask": MASK}, "rejected": {"input_ids": [[1]]}}, [5, 2, 1], 3),
    ],
)
def test_sequences_are_recognised(batch, lengths, padding):
    record = described(batch)
    assert (record.lengths, record.tokens, record.padding) == (lengths, sum(lengths), padding)


@pytest.mark.parametrize("batch", [IDS, None, "text", {"image": IDS}, {"input_ids": 3}, [IDS] * 100])
def test_other_batches_have_no_tokens(batch):
    assert described(batch).tokens is None


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        ([IDS, torch.zeros(2)], 2),
        ((np.zeros((3, 4)), ["a", "b"]), 3),
        ({"step": 1, "text": ["a", "b", "c"]}, 3),
        ([torch.zeros(9), torch.zeros(5), torch.zeros(7)], 3),
        ([torch.zeros(9)] * 16, 16),
        ([{"x": torch.zeros(9)}] * 4, 4),
        (object(), 1),
    ],
)
def test_samples_are_counted(batch, samples):
    assert count_samples(batch) == samples


def test_the_users_function_has_the_last_word():
    told = {"samples": np.int64(4), "bytes": 9, "lengths": torch.tensor([3, 4]), "padding": 1, "tokens": None}
    record = described({"input_ids": IDS}, lambda _: told)
    assert (record.samples, record.nbytes, record.lengths, record.tokens, record.padding) == (4, 9, [3, 4], 7, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _: 3, "is not a dict"),
        (lambda _: {"token": 3}, "has 'token': its keys may be"),
        (lambda _: {"tokens": -1}, "gave -1 as tokens"),
        (lambda _: {"lengths": 3}, "gave 3 as lengths"),
        (lambda batch: batch["absent"], "failed on a batch: KeyError"),
    ],
)
def test_a_bad_function_is_explained(function, message):
    with pytest.raises(UnstallError, match=message):
        described({}, function)
