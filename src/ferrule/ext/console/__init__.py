"""The console: a web page for approvals, sources, recent calls and trying a tool."""
