"""Reading a large OpenAPI file in YAML, against PyYAML's C loader. Usage: python benchmarks/config.py"""

import time

import yaml

from ferrule.sources.documents import parse_yaml

OPERATION = """
  /things/{number}:
    get:
      operationId: getThing{number}
      description: Returns one thing, with the fields that the caller is allowed to see.
      parameters:
        - {{name: limit, in: query, required: false, schema: {{type: integer, maximum: 100}}}}
      responses:
        "200":
          description: The thing.
"""


def timed(read, text):
    start = time.process_time()
    return read(text), time.process_time() - start


for count in (1_000, 10_000):
    text = "paths:" + "".join(OPERATION.format(number=number) for number in range(count))
    ours, our_seconds = timed(parse_yaml, text)
    theirs, their_seconds = timed(lambda text: yaml.load(text, yaml.CSafeLoader), text)
    assert ours == theirs
    figures = f"Ferrule {our_seconds:.3f} s, PyYAML {their_seconds:.3f} s, {their_seconds / our_seconds:.1f}x"
    print(f"{len(text) / 1e6:.1f} MB: {figures}")
