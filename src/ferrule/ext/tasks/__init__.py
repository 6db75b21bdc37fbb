"""This package runs tool calls as durable tasks.

extension.py has the MCP methods, and service.py the queue behind them. worker.py takes tasks from the queue,
and run.py is one run of a task. engine.py and table.py keep the tasks in DBOS.
"""
