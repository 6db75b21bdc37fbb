from ferrule.workspace.scan import PACKAGE_FOLDERS, SETTLED_NS, HardLinks

__all__ = ["PACKAGE_FOLDERS", "SETTLED_NS", "HardLinks"]
