"""The order of the hooks that run at a fork and at exit."""

from support import posix_only, run_script


def test_exit_hooks_run_by_stage_and_survive_an_error():
    out, err = run_script("""
        from flexiq_mp._platform import ExitStage, at_exit

        at_exit(ExitStage.STOP_COORDINATORS, lambda: print("stop") or 1 / 0)
        at_exit(ExitStage.FINISH_FUTURES, lambda: print("finish"))
        at_exit(ExitStage.CLOSE_STORES, lambda: print("close"))
    """)
    assert out.split() == ["finish", "finish", "stop", "close"]
    assert "ZeroDivisionError" in err


@posix_only("Windows has no fork")
def test_a_child_runs_resets_before_guards_whichever_was_registered_first():
    out, _ = run_script("""
        import os
        from functools import partial
        from flexiq_mp._platform import at_fork

        calls = []
        at_fork(
            before=partial(calls.append, "before"), after_in_child=partial(calls.append, "guard")
        )
        at_fork(after_in_child=partial(calls.append, "reset"))
        if os.fork():
            os.wait()
        print(*calls)
    """)
    assert out.splitlines() == ["before reset guard", "before"]
