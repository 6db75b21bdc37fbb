from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_cycle():
    """grimp also counts the imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("ferrule", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "ferrule.mcp.server.suspended" in imports["ferrule.mcp.server.server"]
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)
