import numpy as np

from fedevent.data.posts import Posts
from fedevent.training.sampling import mix_tokens


def test_mixed_post_keeps_its_own_tokens_or_takes_those_of_the_other():
    texts, tags = ["ab cd", "ef gh", "ij", "kl mn"], [["cd"], [], [], ["mn"]]
    posts = Posts.from_texts(texts, [[]] * 4, tags, np.zeros(4), np.zeros(4, int))
    mixed = mix_tokens(posts[[0, 1]], posts[[2, 3]], np.array([1, 0]), np.random.default_rng(0))
    for field in "terms", "char_ngrams", "tags":
        assert (getattr(mixed, field) != getattr(posts[[0, 3]], field)).nnz == 0
