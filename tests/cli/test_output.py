import os
import subprocess
import sys
import time

import pytest


@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_a_pipe_that_takes_a_little_at_a_time_gets_all_of_the_output(unbuffered):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)  # As Node leaves a pipe that it shares with its children.
    program = "from ferrule.cli.output import print_text; print_text('x' * 1_000_000)"
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen([sys.executable, "-c", program], stdout=writing, env=environment) as process:
        os.close(writing)
        with open(reading, "rb") as pipe:
            first = pipe.read(1)
            time.sleep(0.1)
            assert len(first + pipe.read()) == 1_000_001
    assert process.returncode == 0
