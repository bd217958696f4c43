"""Where a prompt pauses for a checkpoint."""

from llamaaddon.engine._cache.policy import checkpoint_places

MESSAGES = range(200, 3500, 200)


def test_a_text_pauses_at_intervals_and_shortly_before_its_end():
    assert checkpoint_places(0, 0, 3584, [], [], batch=512) == {2048, 3328}


def test_where_each_pass_uploads_weights_a_text_is_read_in_whole_batches():
    assert checkpoint_places(0, 0, 3584, [], [], batch=4096) == set()
    assert checkpoint_places(0, 0, 5000, [], [], batch=4096) == {4096}
    assert checkpoint_places(0, 0, 12000, [], [], batch=4096) == {4096, 8192}


def test_there_a_chat_still_pauses_after_its_system_prompt_and_where_it_is_asked_to():
    assert checkpoint_places(0, 0, 3584, [3500], MESSAGES, batch=4096) == {200, 1400, 2600, 3500}
