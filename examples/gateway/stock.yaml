openapi: 3.1.0
info: { title: Parts in stock, version: "1" }
paths:
  /parts/{part}:
    parameters:
      - { name: part, in: path, required: true, schema: { enum: [hinge, latch] } }
    get:
      operationId: level
      summary: Say how many of a part are in stock.
    post:
      operationId: order
      summary: Order one more of a part.
