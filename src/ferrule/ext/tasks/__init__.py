"""This package runs tool calls as durable tasks.

extension.py has the MCP methods, service.py the queue behind them, and run.py one run of a task. engine.py
and table.py keep the tasks in DBOS.
"""
