import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlsys.utils.processes import MEMORY_BYTES, LimitedFunction, LimitExceeded
from tests.nodes import has_ended, until

PID = "__import__('os').getpid()"


@pytest.fixture
def evaluate():
    """Evaluates Python in the child."""
    function = LimitedFunction("builtins:eval")
    yield lambda code, cpu_seconds=30: function.call(cpu_seconds, code, {})
    function.close()


def test_calls_share_one_child(evaluate):
    assert evaluate(PID) == evaluate(PID) != os.getpid()


@pytest.mark.parametrize(
    "code",
    [
        "9**9**9",
        "sum(range(10**15))",  # C code that never looks for signals
        "exec('while True:\\n try:\\n  while True: pass\\n except BaseException: pass')",
    ],
)
def test_a_call_that_never_ends_is_ended(evaluate, code):
    child = psutil.Process(evaluate(PID))
    with pytest.raises(LimitExceeded):
        evaluate(code, cpu_seconds=0.2)
    assert not child.is_running()
    assert evaluate("1 + 1") == 2


@pytest.mark.parametrize("ignored", [signal.SIGPROF, signal.SIGCHLD])
def test_the_limit_holds_whatever_signals_the_parent_ignores_or_blocks(evaluate, ignored):
    handler = signal.signal(ignored, signal.SIG_IGN)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [ignored])
    try:
        with pytest.raises(LimitExceeded):
            evaluate("sum(range(10**9))", cpu_seconds=0.2)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(ignored, handler)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")
def test_a_call_that_takes_too_much_memory_is_ended(evaluate):
    for kept in range(3):  # what earlier calls have kept, as in a cache, does not count
        assert evaluate(f"setattr(__import__('os'), 'kept{kept}', bytes({MEMORY_BYTES // 2})) or 7") == 7
    with pytest.raises(LimitExceeded):
        evaluate(f"len(bytes({MEMORY_BYTES * 2}))")


def test_numpy_starts_no_threads_that_would_use_up_the_memory_of_a_call(evaluate):
    assert evaluate("__import__('numpy').ones((500, 500)).dot([1] * 500).sum()") == 250_000
    assert psutil.Process(evaluate(PID)).num_threads() == 1


def test_time_without_the_cpu_does_not_count(evaluate):
    assert evaluate("__import__('time').sleep(1) or 7", cpu_seconds=0.5) == 7


@pytest.mark.parametrize("on_exit_of_a_child", [signal.SIG_DFL, signal.SIG_IGN])
def test_a_child_that_was_killed_is_replaced(evaluate, on_exit_of_a_child):
    handler = signal.signal(signal.SIGCHLD, on_exit_of_a_child)
    try:
        killed = evaluate(PID)
        os.kill(killed, signal.SIGKILL)
        assert evaluate(PID) != killed
    finally:
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "builtins:eval raised ZeroDivisionError: division by zero"),
        ("__import__('os')._exit(3)", "the process of builtins:eval ended with status 3"),
        (f"__import__('os').kill({PID}, 9)", "the process of builtins:eval ended with signal 9"),
    ],
)
def test_a_failure_names_its_cause(evaluate, code, message):
    with pytest.raises(RuntimeError, match=message):
        evaluate(code)
    assert evaluate("1 + 1") == 2


def test_a_missing_module_is_named():
    with pytest.raises(RuntimeError, match="No module named 'not_installed'"):
        LimitedFunction("not_installed:function").call(30)


def test_the_child_imports_from_the_parents_path_and_not_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "pkgutil.py").write_text("raise SystemExit(4)")
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "doubling.py").write_text("def double(number): return 2 * number")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "library")
    function = LimitedFunction("doubling:double")
    assert function.call(30, 4) == 8
    function.close()


def test_an_interrupted_call_leaves_no_answer_for_the_next(evaluate):
    def interrupt(*_):
        raise KeyboardInterrupt

    handler = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    evaluate(PID)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            evaluate("__import__('time').sleep(30) or 'stale'")
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, handler)
    assert evaluate("'fresh'") == "fresh"


def test_each_thread_gets_its_own_answers(evaluate):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(evaluate, map(str, range(500)))) == list(range(500))


def test_a_fork_gets_a_child_of_its_own(evaluate):
    child = evaluate(PID)
    fork = multiprocessing.get_context("fork").Process(target=lambda: os._exit(evaluate(PID) == child))
    fork.start()
    fork.join()
    assert fork.exitcode == 0
    assert evaluate(PID) == child


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_child_ends_quietly_with_its_parent(ending):
    program = (
        "import os; from rlsys.utils.processes import LimitedFunction; "
        f"print(LimitedFunction('os:getpid').call(30), flush=True); {ending}"
    )
    # The child holds the pipes too, so this returns only once it has closed them.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert ended.stderr == ""
    until(lambda: has_ended(int(ended.stdout)), 30)
