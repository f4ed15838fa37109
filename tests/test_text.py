import unicodedata
from itertools import islice

import numpy as np
import pytest

from gradloom.data.text import RandomWindows, Tokenizer, consecutive_windows, read_text, split

CLEAN = "Élevé dans un château,\nil s'étonna.\n"


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN.encode("utf-8-sig"), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r").encode(), "utf-8"),
        (unicodedata.normalize("NFD", CLEAN).encode(), "utf-8"),
        (CLEAN.encode("cp1252"), "cp1252"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    (path := tmp_path / "a.txt").write_bytes(content)
    assert read_text(path, encoding) == CLEAN


def test_words_and_marks_are_tokens():
    text = 'ROMEO:\nDon\'t (peut-être) pay 3.14, <unk>--"नमस्ते"!'
    tokenizer = Tokenizer.from_text(text, "word")
    assert [tokenizer.vocabulary[n] for n in tokenizer.encode(text)] == [
        *("ROMEO", ":", "\n", "Don't", "(", "peut-être", ")", "pay", "3.14", ",", "<unk>", "--"),
        *('"', "नमस्ते", '"', "!"),
    ]


@pytest.mark.parametrize("kind", ["char", "word"])
def test_decode_inverts_encode(kind):
    tokenizer = Tokenizer.from_text(CLEAN, kind)
    ids = tokenizer.encode(unicodedata.normalize("NFD", CLEAN))
    assert tokenizer.decode(ids.tolist()) == CLEAN
    with pytest.raises(IndexError, match="id -1"):
        tokenizer.decode([-1])


def test_random_windows_are_seeded_and_resume():
    def starts(windows, count):
        return [x[:, 0].tolist() for x, _ in islice(windows, count)]

    first, second, other = (RandomWindows(np.arange(12), 8, 4, seed) for seed in (1, 1, 2))
    early, state, late = starts(first, 20), first.state_dict(), starts(first, 3)
    second.load_state_dict(state)
    assert starts(second, 3) == late
    assert starts(other, 20) != early
    assert set(np.ravel(early)) == set(range(8))
    x, y = next(iter(first))
    assert x.shape == (8, 4)
    assert y.tolist() == (x + 1).tolist()


@pytest.mark.parametrize("count", [2, 13, 14, 25])
def test_validation_scores_each_token_once(count):
    batches = consecutive_windows(np.arange(count), 3, 4)
    assert {x.shape for batch in batches for x in batch} == {(3, 4)}
    inputs, targets = (np.ravel([batch[n].numpy() for batch in batches]) for n in (0, 1))
    assert targets[targets != -100].tolist() == list(range(1, count))
    assert inputs[targets != -100].tolist() == list(range(count - 1))


def test_split_holds_out_the_end():
    assert [part.tolist() for part in split(np.arange(10), 0.3)] == [list(range(7)), [7, 8, 9]]
    assert split(np.arange(5), 0.01)[1].tolist() == [3, 4]
