import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """import-linter leaves out imports for type checking. Here they count, as do those inside functions."""
    graph = grimp.build_graph("unstall", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(graphlib.TopologicalSorter(imports).static_order())  # its error names a circle
    assert in_order.index("unstall.capture.recorder") < in_order.index("unstall.capture.install")
