import threading
from unittest import mock

from steadygpt.support import cores


def test_a_sleeping_team_is_held_only_while_the_process_queues_for_a_core(monkeypatch):
    ended, teams, waited = threading.Event(), [], iter([0, 0, 10**12, 2 * 10**12, 2 * 10**12])
    seen = []

    def statistics():
        seen.append([team.is_set() for team in teams])
        if (nanoseconds := next(waited, None)) is None:
            ended.set()
        return f"1 {2 * 10**12 if nanoseconds is None else nanoseconds} 1"

    def thread(target, args, daemon):
        return mock.Mock(start=lambda: teams.append(args[0]))

    monkeypatch.setattr(cores, "POLL_SECONDS", 0.001)
    with mock.patch.object(cores.threading, "Thread", thread):
        cores._watch(mock.Mock(read_text=statistics), ended)
    assert seen == [[], [], [], [False], [False], [True]]
