import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from support import is_gone, until

from ferrule import Child, Output, run_command

LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run}


@pytest.fixture(params=LOOPS)
def run(request):
    return LOOPS[request.param]


def shell(script, **options):
    return run_command(["sh", "-c", script], **options)


def test_streams_status_and_folder(run, tmp_path):
    done = run(shell("pwd; echo oops >&2; exit 3", cwd=tmp_path))
    assert (done.stdout, done.stderr, done.exit_code, done.timed_out) == (f"{tmp_path}\n", "oops\n", 3, False)


def test_the_streams_can_be_opened_by_name(run):
    done = run(shell("cat /dev/stdin > /dev/stderr", stdin="héllo"))
    assert (done.stderr, done.exit_code) == ("héllo", 0)


def test_without_input_stdin_is_the_null_device(run):
    assert run(shell("test -c /dev/stdin && cat")).exit_code == 0


def test_the_child_gets_no_secret_and_no_descriptor(run, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    assert run(shell('echo "$SOME_TOKEN/$GIVEN"', env={"GIVEN": "yes"})).stdout == "/yes\n"
    assert run(run_command(["ls", "/dev/fd/"])).stdout.split() == ["0", "1", "2", "3"]


def test_large_input_is_delivered_or_dropped(run):
    text = "line é\n" * 400_000
    assert run(run_command(["cat"], stdin=text)).stdout == text
    assert run(run_command(["head", "-1"], stdin=text)).stdout == "line é\n"


def test_a_flood_is_capped(run):
    done = run(shell("echo first; head -c 30000000 /dev/zero; echo last"))
    assert len(done.stdout) < 10_000_100
    assert done.stdout.startswith("first")
    assert done.stdout.endswith("last\n")
    assert "[20,000,011 bytes of output left out]" in done.stdout


@given(st.lists(st.text("abc", max_size=30)))
def test_output_keeps_both_ends_however_it_arrives(chunks):
    output, whole = Output(20), "".join(chunks)
    for chunk in chunks:
        output.add(chunk.encode())
    cut = f"{whole[:10]}\n[{len(whole) - 20} bytes of output left out]\n{whole[-10:]}"
    assert output.text == (whole if len(whole) <= 20 else cut)


def test_many_children_at_once_leave_nothing_open(run):
    async def main():
        await shell("true")
        before = psutil.Process().num_fds()
        done = await asyncio.gather(*(run_command(["cat"], stdin=str(number)) for number in range(40)))
        assert [result.stdout for result in done] == list(map(str, range(40)))
        with pytest.raises(FileNotFoundError):
            await run_command(["no-such-program"])
        assert psutil.Process().num_fds() <= before

    run(main())


def test_a_timeout_ends_a_grandchild_and_keeps_the_output(run):
    done = run(shell("trap '' TERM; sleep 300 & echo $!; wait", timeout=0.7))
    assert done.timed_out
    until(lambda: is_gone(done.stdout))


def test_the_group_ends_with_the_program(run):
    done = run(shell("sleep 300 & echo $!"))
    assert (done.exit_code, done.timed_out) == (0, False)
    until(lambda: is_gone(done.stdout))


def test_a_daemon_that_holds_the_pipes_does_not_hold_the_answer(run):
    script = "import subprocess; print(subprocess.Popen(['sleep', '300'], start_new_session=True).pid)"
    done = run(run_command([sys.executable, "-c", script]))
    os.kill(int(done.stdout), signal.SIGKILL)
    assert done.exit_code == 0


@pytest.mark.parametrize("detached", [False, True])
def test_cancelling_ends_a_grandchild(run, detached):
    script = (
        f"import subprocess; child = subprocess.Popen(['sleep', '300'], start_new_session={detached})\n"
        "print(child.pid, flush=True); child.wait()"
    )

    async def main():
        heard = asyncio.Queue()
        task = asyncio.create_task(run_command([sys.executable, "-c", script], on_output=heard.put_nowait))
        pid = await heard.get()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return pid

    pid = run(main())
    until(lambda: is_gone(pid))


def test_a_conversation_with_a_child(run):
    async def main():
        heard = asyncio.Queue()
        child = await Child.start(["cat"], lambda *report: heard.put_nowait(report))
        for line in (b"one\n", b"two\n"):
            child.stdin.write(line)
            assert await heard.get() == (1, line)
        child.kill()
        assert await child.exited == -signal.SIGKILL
        child.stdin.write(b"too late")
        assert child.stdin.is_closing()

    run(main())


@pytest.mark.parametrize("loop", LOOPS)
def test_killing_ferrule_ends_children_and_grandchildren(loop):
    script = (
        f"import os, {loop}, ferrule\n"
        "command = ['sh', '-c', 'sleep 300 & echo $$ $!; wait']\n"
        f"{loop}.run(ferrule.run_command(command, on_output=lambda data: os.write(1, data)))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = parent.stdout.readline().split()
        assert [is_gone(pid) for pid in pids] == [False, False]
        parent.kill()
    until(lambda: all(map(is_gone, pids)))


def test_a_program_that_used_a_child_exits_without_warnings():
    script = "import asyncio, ferrule; asyncio.run(ferrule.run_command(['true']))"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", script], capture_output=True, check=True)
    assert b"Warning" not in done.stderr


async def test_a_killed_script_does_not_go_on_to_its_next_line(tmp_path, monkeypatch):
    def slow_kill(process, kill=psutil.Process.kill):
        """Gives the script all the time that it needs to notice."""
        kill(process)
        until(lambda: is_gone(child.pid))

    monkeypatch.setattr(psutil.Process, "kill", slow_kill)
    started = asyncio.Event()
    script = "sleep 300 & echo; wait; : > went-on"
    child = await Child.start(["sh", "-c", script], lambda *_: started.set(), cwd=tmp_path)
    await started.wait()
    child.kill()
    assert await child.exited == -signal.SIGKILL and not (tmp_path / "went-on").exists()
