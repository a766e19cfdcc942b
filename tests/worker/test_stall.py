from disagg_worker.server.watchdog import StallDetector


def test_work_with_no_progress_is_a_stall_after_the_limit_and_not_before():
    detector = StallDetector(limit_s=4)
    assert [detector.poll(7, has_work=True) for _ in range(5)] == [False] * 4 + [True]


def test_a_long_idle_time_does_not_count_against_the_work_that_follows():
    detector = StallDetector(limit_s=4)
    assert not any(detector.poll(7, has_work=False) for _ in range(100))
    assert not any(detector.poll(7, has_work=True) for _ in range(4))


def test_slow_but_steady_work_is_no_stall():
    detector = StallDetector(limit_s=4)
    assert not any(detector.poll(poll // 4, has_work=True) for poll in range(100))
